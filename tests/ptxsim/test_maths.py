"""CUDA's maths library, as NVRTC expands it, against torch. It reaches many rare instructions."""

import numpy as np
import pytest
import torch

from tests.ptxsim.running import from_cuda, run

pytestmark = pytest.mark.sim

FUNCTIONS = {
    "expf(x)": lambda x, y: x.exp(),
    "exp2f(x)": lambda x, y: x.exp2(),
    "expm1f(x)": lambda x, y: x.expm1(),
    "logf(x)": lambda x, y: x.log(),
    "log2f(x)": lambda x, y: x.log2(),
    "log1pf(x)": lambda x, y: x.log1p(),
    "powf(x, y)": torch.pow,
    "sqrtf(x)": lambda x, y: x.sqrt(),
    "rsqrtf(x)": lambda x, y: x.rsqrt(),
    "hypotf(x, y)": torch.hypot,
    "erff(x)": lambda x, y: x.erf(),
    "erfcf(x)": lambda x, y: x.erfc(),
    "erfinvf(x)": lambda x, y: x.erfinv(),
    "tanhf(x)": lambda x, y: x.tanh(),
    "sinhf(x)": lambda x, y: x.sinh(),
    "coshf(x)": lambda x, y: x.cosh(),
    "sinf(x)": lambda x, y: x.sin(),
    "cosf(x)": lambda x, y: x.cos(),
    "tanf(x)": lambda x, y: x.tan(),
    "asinf(x)": lambda x, y: x.asin(),
    "atan2f(x, y)": torch.atan2,
    "fmodf(x, y)": torch.fmod,
    "x / y": torch.div,
    "rintf(x)": lambda x, y: x.round(),
    "floorf(x)": lambda x, y: x.floor(),
    "fminf(x, y)": torch.fmin,
    "copysignf(x, y)": torch.copysign,
    "isfinite(x) + 2 * isinf(y)": lambda x, y: x.isfinite() + 2.0 * y.isinf(),
    "__saturatef(x)": lambda x, y: x.nan_to_num(0).clamp(0, 1),
    "float(double(x) * y + 1)": lambda x, y: x * y + 1,
}
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, 88.0, 1e-40, 3e9, -1e30, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("expression", FUNCTIONS)
def test_a_function_of_the_maths_library(expression):
    kernel = from_cuda(f"""
        extern "C" __global__ void kernel(const float* xs, const float* ys, float* results) {{
          const float x = xs[threadIdx.x], y = ys[threadIdx.x];
          results[threadIdx.x] = {expression};
        }}""")
    x, y = 3 * np.random.default_rng(0).standard_normal((2, 256), np.float32)
    special = np.reshape(np.meshgrid(SPECIAL, SPECIAL), (2, -1))
    x[: special.shape[1]], y[: special.shape[1]] = special
    results = np.zeros_like(x)
    run(kernel, x, y, results, block=len(x))
    expected = FUNCTIONS[expression](torch.from_numpy(x).double(), torch.from_numpy(y).double())
    np.testing.assert_allclose(results, expected.float(), rtol=1e-6, atol=1e-44)

"""A weight carries the type of its activations, and their static scale."""

import copy
import json
import pickle

import pytest
import torch

import packmul as pm
from packmul.formats import FORMATS, Activations, Quantized, Scheme
from packmul.layouts.text import layout_from_text
from packmul.weight.copies import overwrite
from packmul.weight.create import from_source
from packmul.weight.state import Stored, to_state
from packmul.weight.streams import Source
from tests.weight.samples import on_each_device, randn, values_of
from tests.weight.variants import BF16, E4M3, F32, build, experts

STATIC = {"activations": "fp8", "activation_scale": 0.25}


def static(scale=0.25, shape=(8, 256), device="cpu"):
    return pm.quantize(randn(*shape).to(device), "int4", activations="fp8", activation_scale=scale)


@on_each_device
@pytest.mark.parametrize(("name", "dtype"), [("fp8", E4M3), ("int8", torch.int8)])
@pytest.mark.parametrize(
    ("scale", "scaling"), [("token", "token"), ("group", "group"), (2, "static")]
)
def test_the_choice_is_recorded_and_changes_no_value(target, name, dtype, scale, scaling):
    dense = randn(20, 200).to(target.device)
    w = pm.quantize(dense, "int4", activations=name, activation_scale=scale)
    assert w._layout.scheme.activations == Activations(dtype, scaling)
    assert (w._x_scale is not None) == (scaling == "static")
    assert values_of(w).equal(values_of(pm.quantize(dense, "int4")))
    assert f"symmetric, {name} activations with " in repr(w)
    assert layout_from_text(w._cell.text) == w._layout
    state = to_state(w)
    header = json.loads(bytes(state["header"].tolist()))
    assert header["activations"] == {"format": name, "scaling": scaling}
    assert Stored.parse(state).scheme == w._layout.scheme


@on_each_device
@pytest.mark.parametrize("shape", [(8, 256), (2, 8, 256)], ids=str)
def test_a_static_scale_goes_with_every_copy_and_is_shared_with_none(target, shape):
    given = torch.tensor([[0.25]], device=target.device, requires_grad=True)
    w = static(given, shape, target.device)
    twins = [w.clone(), w.half(), copy.deepcopy(w), pickle.loads(pickle.dumps(w)), w[:1]]
    twins += [w[..., 128:], pm.interleave(w, w), torch.cat([w]), torch.empty_like(w).copy_(w)]
    twins += [torch.cat([w, w], dim) for dim in range(w.dim())]
    twins.append(w[0] if w.dim() == 3 else torch.stack([w, w]))
    for twin in (w, *twins):
        assert twin._layout.scheme.activations == Activations(E4M3, "static")
        torch.testing.assert_close(twin._x_scale, given.detach()[0], rtol=0, atol=0)
        assert not twin._x_scale.requires_grad
    addresses = {given.data_ptr(), *(twin._x_scale.data_ptr() for twin in (w, *twins))}
    assert len(addresses) == len(twins) + 2
    assert w.cpu()._x_scale.tolist() == [0.25]
    assert w.to("meta")._x_scale.is_meta


@on_each_device
def test_loading_another_static_scale_keeps_its_address(target):
    w = static(device=target.device)
    alias, address = w.detach(), w._x_scale.data_ptr()
    w.copy_(static(3))
    assert alias._x_scale.tolist() == [3]
    overwrite(w, Stored.parse(to_state(static(5))).source(w.device))
    assert (alias._x_scale.tolist(), w._x_scale.data_ptr()) == ([5], address)


def test_tracers_see_a_static_scale_as_data():
    w = static()
    names, context = w.__tensor_flatten__()
    assert context == static(3).__tensor_flatten__()[1]
    inner = {name: getattr(w, name) for name in names}
    assert type(w).__tensor_unflatten__(inner, context, w.shape, w.stride())._x_scale is w._x_scale


@pytest.mark.parametrize(
    "join", [pm.interleave, lambda *both: torch.cat(both), lambda *both: torch.stack(both)]
)
def test_only_equal_activations_join(join):
    with pytest.raises(ValueError, match=r"static activation scales (0.25 and 3|3 and 0.25);"):
        join(static(), static(3))
    for other in (static("token"), pm.quantize(randn(8, 256), "int4")):
        with pytest.raises(ValueError, match="fp8 activations with a static scale"):
            join(static(), other)
        with pytest.raises(ValueError, match="it must match the weight that it overwrites"):
            other.copy_(static())


def test_groups_stay_multiples_of_32():
    w = static()
    assert w[:, 32:]._layout.scheme.group_size == 32
    with pytest.raises(ValueError, match=r"starts at column 16, .* a multiple of 32"):
        w[:, 16:]
    v = build(8, 1024, "int4", 128, shuffled=True)
    assert v.pack()[:, :130]._layout.scheme.group_size == 16
    shard = v.pack(**STATIC)[:, :130]
    assert shard._layout.scheme.group_size == 32
    assert values_of(shard).equal(v.values[:, :130])
    v = experts("act-order", 2, 8, 128)
    joined = torch.cat([v.pack(**STATIC)[..., :7], v.pack(**STATIC)[..., 7:]], 2)
    assert values_of(joined).equal(v.values)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("activations", ["fp8", "int8"])
def test_a_format_is_taken_if_the_8_bit_type_holds_its_values(format, symmetric, activations):
    numbers = torch.tensor(FORMATS[format].values).nan_to_num(0)
    integer = format.startswith(("int", "ternary"))
    if not symmetric:
        numbers = numbers[:, None] - numbers
    dtypes = [E4M3, torch.float8_e5m2] if activations == "fp8" else [torch.int8]
    exact = any(numbers.to(dtype).float().equal(numbers) for dtype in dtypes)
    # Symmetric int5 would fit e4m3, but saves nothing over int8 activations.
    taken = exact and (symmetric or integer) and (format, activations) != ("int5", "fp8")
    options = {"group_size": 32, "symmetric": symmetric, "activations": activations}
    if taken:
        assert pm.quantize(randn(2, 64), format, **options)._layout.scheme.activations
    else:
        with pytest.raises(ValueError, match=r"cannot hold|takes no zero points"):
            pm.quantize(randn(2, 64), format, **options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"activations": "fp4"}, ValueError, "activations is 'fp4'; .* None or one of 'fp8', "),
        ({"activations": E4M3}, ValueError, "activations is torch.float8_e4m3fn"),
        ({"activations": None}, ValueError, "activation_scale is 0.25, which needs activations="),
        ({"activation_scale": "static"}, ValueError, "is 'static'; it must be 'token', 'group', a"),
        ({"activation_scale": None}, TypeError, "activation_scale is None"),
        ({"activation_scale": True}, TypeError, "activation_scale is True"),
        ({"activation_scale": torch.ones(2)}, ValueError, r"is torch.float32 \[2\]"),
        ({"activation_scale": torch.ones(1, device="meta")}, ValueError, "on the meta device"),
        *(
            ({"activation_scale": scale}, ValueError, "must be positive and finite in float32")
            for scale in (0, -1.0, torch.nan, torch.inf, 1e39, 1e-50, 10**400, torch.zeros(()))
        ),
        ({"group_size": 48}, ValueError, "group_size is 48; .* a multiple of 32, or None"),
        ({"symmetric": False, "zero_kind": "float"}, ValueError, "takes no float zero points"),
        ({"symmetric": False, "zero_kind": "offset"}, ValueError, "takes no offsets"),
        ({"format": "nvfp4"}, ValueError, "group_size is 16"),
        ({"format": pm.Codebook([-1, 1])}, ValueError, "values of codebook; 'fp8' takes int1 to"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        pm.quantize(randn(2, 96), **{"format": "int4", **STATIC, **options})


@pytest.mark.parametrize(("scaling", "x_scale"), [("static", None), ("token", torch.ones(1))])
def test_from_source_needs_a_scale_exactly_for_static_activations(scaling, x_scale):
    scheme = Scheme(FORMATS["int4"], None, F32, False, activations=Activations(E4M3, scaling))
    rows = Quantized(torch.zeros(1, 32, dtype=torch.uint8), torch.ones(1, 1))
    with pytest.raises(ValueError, match=r"x_scale is (missing|given); static activations need it"):
        from_source(Source(scheme, (), 1, 32, [[rows]], None, x_scale), BF16, torch.device("cpu"))


@pytest.mark.parametrize(
    ("x_scale", "message"),
    [
        (None, "x_scale is missing"),
        (torch.zeros(1), "x_scale is 0.0; it must be positive"),
        (torch.ones(2), r"x_scale is torch.float32 \[2\]; its header calls for"),
    ],
)
def test_a_damaged_static_scale_is_named(x_scale, message):
    state = to_state(static()) | {"x_scale": x_scale}
    with pytest.raises(ValueError, match=message):
        Stored.parse({name: part for name, part in state.items() if part is not None})

"""`pm.generate` gives what transformers' own loop gives, and leaves to it what it cannot do."""

import copy
import functools
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, DynamicCache

import packmul as pm
from packmul.models.engine import decoding, stepping
from packmul.models.engine.decoding import Decoder
from packmul.models.generating import DECODER
from packmul.weight.overwriting import graphs_exist
from tests.models import tiny
from tests.models.families import with_trait

PROMPTS = torch.randint(1, 64, (3, 7), generator=torch.Generator().manual_seed(0))
LEFT = (torch.arange(7) >= torch.tensor([[0], [3], [6]])).long()
SAMPLED = {"do_sample": True, "temperature": 1.5, "top_k": 20, "top_p": 0.9}


def build(family="Llama", **settings):
    model = tiny.family(family, num_hidden_layers=2, initializer_range=0.3, **settings)
    return pm.quantize_model(model, "int8")


@pytest.fixture(scope="module")
def model():
    return build()


def answer(model, ids=PROMPTS, seed=0, **options):
    """Returns the result, and whether packmul's loop made it."""
    options = {"max_new_tokens": 8, "attention_mask": torch.ones_like(ids)} | options
    options = {k: v.to(model.device) if torch.is_tensor(v) else v for k, v in options.items()}
    torch.manual_seed(seed)
    start = decoding.Decoding.start
    with mock.patch.object(decoding.Decoding, "start", autospec=True, side_effect=start) as spy:
        return model.generate(ids.to(model.device), **options), spy.called


def assert_same(model, is_ours=True, ids=PROMPTS, **options):
    wanted, _ = answer(model, ids, **copy.deepcopy(options), disable_compile=True)
    found, was_ours = answer(model, ids, **options, custom_generate=pm.generate)
    assert was_ours == is_ours
    assert found.dtype == wanted.dtype
    assert found.equal(wanted)
    return found


class Recorder:
    """Serves as a streamer, and as a processor or a criterion that changes nothing."""

    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append(tokens.tolist())

    def end(self):
        self.calls.append("end")

    def process(self, ids, scores):
        self.calls.append((ids.tolist(), ids.device, scores.dtype))
        return scores

    def stop(self, ids, scores):
        self.calls.append((ids.tolist(), ids.device, scores))
        return ids[:, -1] % 5 == 0


@pytest.mark.parametrize("family", with_trait("decodes"))
def test_each_family(family):
    sliding = family in ("Mistral", "Ministral", "Mixtral", "Gemma2", "Gemma3", "GptOss")
    model = build(family, **({"sliding_window": 4} if sliding else {}))
    assert_same(model)
    assert_same(model, attention_mask=LEFT, **SAMPLED)


@pytest.mark.parametrize(
    "options",
    [
        {"eos_token_id": [*range(0, 64, 4)], "pad_token_id": 1, "max_new_tokens": 30},
        {"eos_token_id": [*range(0, 64, 2)], "min_new_tokens": 3, **SAMPLED},
        {"repetition_penalty": 3.0, "attention_mask": LEFT, "no_repeat_ngram_size": 2},
        {"num_return_sequences": 2, "min_p": 0.1, "attention_mask": LEFT.bool(), **SAMPLED},
        {"prefix_allowed_tokens_fn": lambda row, ids: [row, 9, len(ids)], "max_new_tokens": 3},
        {"guidance_scale": 2.0, "ids": PROMPTS[:1]},
        {"max_new_tokens": 1, "ids": PROMPTS[:, :1].int()},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_that_the_loop_serves(model, options):
    assert_same(model, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"attention_mask": LEFT.flip(1)},
        {"attention_mask": LEFT.roll(1, 1)},
        {"position_ids": 2 * torch.arange(7)[None]},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"prompt_lookup_num_tokens": 2, "ids": PROMPTS[:1]},
        {"past_key_values": DynamicCache()},
        {"prefill_chunk_size": 4},
        {"inputs_embeds": torch.ones(3, 7, 64)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_that_go_to_transformers(model, options):
    assert_same(model, False, **options)


def test_models_that_go_to_transformers(model):
    assert_same(model, False, PROMPTS[:1], assistant_model=tiny.family("Llama"))
    assert_same(pm.quantize_model(tiny.build("t5", torch.float32), "int8"), False)
    types = ["full_attention", "sliding_attention"]
    assert_same(
        build("Qwen2Moe", use_sliding_window=True, sliding_window=4, layer_types=types), False
    )
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    assert_same(build(rope_parameters=rope, max_position_embeddings=8), False)
    assert_same(build(attention_dropout=0.5).train(), False)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("parts", ["", "stop", "process stop"])
def test_callers_code_sees_the_same_calls(device, parts):
    """The processor's verdict does not depend on the last bits of the logits."""
    model, calls = build().to(device, torch.float16), []
    for options in ({"disable_compile": True}, {"custom_generate": pm.generate}):
        seen = [Recorder() for _ in range(3)]
        options |= {"logits_processor": [seen[0].process]} if "process" in parts else {}
        options |= {"stopping_criteria": [seen[1].stop]} if parts else {}
        few = {"suppress_tokens": [i for i in range(64) if i not in (5, 7, 11, 12)]}
        options |= few | {"eos_token_id": 7, "pad_token_id": 3, "min_new_tokens": 2}
        found, _ = answer(model, streamer=seen[2], **options)
        calls.append([found.tolist(), *(each.calls for each in seen)])
    assert calls[0] == calls[1]


def test_stop_strings_get_their_tokenizer(model, tmp_path):
    tiny.save_tokenizer(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    whole = assert_same(model, ids=PROMPTS[:1])
    with mock.patch.object(transformers.StopStringCriteria, "clean_tokenizer_vocab") as vocabulary:
        vocabulary.return_value = tuple(f"{word} " for word in tiny.WORDS), tuple(range(64))
        stop = {"stop_strings": f"{tiny.WORDS[whole[0, 9]]} ", "tokenizer": tokenizer}
        assert assert_same(model, ids=PROMPTS[:1], **stop).shape[1] <= 10


def test_a_dictionary_has_scores_and_a_cache_to_go_on_from():
    model = build("Mistral", sliding_window=4)
    options = dict.fromkeys(["return_dict_in_generate", "output_scores", "output_logits"], True)
    options |= SAMPLED | {"attention_mask": LEFT, "eos_token_id": [*range(0, 64, 8)]}
    wanted, _ = answer(model, **options)
    found, was_ours = answer(model, **options, custom_generate=pm.generate)
    assert was_ours
    assert found.keys() == wanted.keys()
    torch.testing.assert_close(found.to_tuple()[:3], wanted.to_tuple()[:3], rtol=0, atol=1e-4)
    mask = torch.nn.functional.pad(LEFT, (0, found.sequences.shape[1] - 7), value=1)
    more = [answer(model, x[0], attention_mask=mask, past_key_values=x[3]) for x in (found, wanted)]
    assert more[0][0].equal(more[1][0])
    options = {"return_dict_in_generate": True, "output_hidden_states": True}
    assert len(answer(model, **options, custom_generate=pm.generate)[0].hidden_states) == 8
    assert_same(model)  # the hooks that transformers has left do no harm


@pytest.mark.parametrize("family", ["Llama", "Mistral"])
def test_later_calls_leave_a_result_as_it_is(family):
    model = build(family)
    vars(model)[DECODER] = Decoder(chats=True)  # so that a CPU keeps its slot
    options = {"return_dict_in_generate": True, "custom_generate": pm.generate}
    cache = answer(model, PROMPTS[:1], **options)[0][1]
    before = copy.deepcopy(cache)
    answer(model, PROMPTS[1:2], **options)
    for found, wanted in zip(cache.layers, before.layers, strict=True):
        assert found.keys.equal(wanted.keys)


def test_a_wrapper_around_it_is_served_too(model):
    wrapped = functools.partial(pm.generate)
    for options, is_ours in (({}, True), ({"num_beams": 2}, False)):
        found, was_ours = answer(model, **options, custom_generate=wrapped)
        assert was_ours == is_ours
        assert found.equal(answer(model, **options)[0])
    for options in ({"generation_config": transformers.GenerationConfig()}, {"max_new_tokens": 3}):
        with pytest.raises(TypeError, match="transformers calls this"):
            pm.generate(model, PROMPTS, **options)


@pytest.fixture
def small_caches(monkeypatch):
    monkeypatch.setattr(decoding, "_BATCH_ROOM", 4)
    monkeypatch.setattr(decoding, "_ROW_ROOM", 4)


def test_the_cache_grows(model, small_caches):
    assert_same(model, attention_mask=LEFT, max_new_tokens=24)


def test_a_chat_serves_dynamic_rope(small_caches):
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    model = build(rope_parameters=rope, max_position_embeddings=8)
    vars(model)[DECODER] = Decoder(chats=True)
    found, was_ours = answer(model, max_new_tokens=16, custom_generate=pm.generate)
    assert was_ours
    assert found.equal(answer(model, max_new_tokens=16)[0])


def test_a_huge_limit_takes_no_memory_until_it_is_needed(model):
    assert_same(model, max_new_tokens=10**9, eos_token_id=[*range(0, 64, 2)])


def test_a_large_batch_of_short_rows_takes_a_small_cache(model):
    with mock.patch.object(decoding, "Slot", side_effect=decoding.Slot) as slot:
        assert_same(model, ids=PROMPTS[:, :2].repeat(100, 1), max_new_tokens=2)
    assert slot.call_args.args[1:3] == (300, 6)


def test_a_chat_computes_only_what_its_cache_lacks(small_caches):
    model, prefill = build(), stepping.Stepper.prefill
    vars(model)[DECODER] = Decoder(chats=True)
    whole = assert_same(model, ids=PROMPTS[:1])
    changed = whole.clone()
    changed[0, 3] ^= 1
    for ids, new in ((torch.cat([whole, *PROMPTS[1:, None]], 1), 15), (whole, 1), (changed, 12)):
        with mock.patch.object(
            stepping.Stepper, "prefill", autospec=True, side_effect=prefill
        ) as spy:
            assert_same(model, ids=ids)
        assert [call.args[1].shape[1] for call in spy.call_args_list if len(call.args) > 2] == [new]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_changes_after_the_first_call_take_effect(device):
    peft = pytest.importorskip("peft") if device == "cpu" else None
    model = build().to(device, torch.float32 if device == "cpu" else torch.float16)
    vars(model)[DECODER] = Decoder(chats=device == "cpu")  # so that a CPU keeps its slot too
    answers = []

    def check(is_ours=True):
        answer(model, PROMPTS[1:2], custom_generate=pm.generate)
        found, was_ours = answer(model, PROMPTS[:1], custom_generate=pm.generate)
        assert was_ours == is_ours
        assert found.tolist() not in answers
        answers.append(found.tolist())
        assert_greedy(model, found)

    check()
    hook = model.model.layers[0].mlp.register_forward_hook(lambda _, x, y: -y)
    check(is_ours=False)
    hook.remove()
    model.model.norm.weight.data.neg_()
    check()
    model.model.norm.weight.data = (
        model.model.norm.weight.data.roll(1) * torch.arange(64).to(device) / 64
    )
    check()
    model.model.layers[1].self_attn.scaling *= 0.01
    check()
    model.model.rotary_emb.inv_freq.data.mul_(3)
    check()
    model.model.layers[0].mlp.down_proj = (
        build("Gemma").model.layers[1].mlp.down_proj.to(device, model.dtype)
    )
    check()
    if peft:
        settings = peft.LoraConfig(
            target_modules=["v_proj"], init_lora_weights=False, lora_alpha=99
        )
        peft.get_peft_model(model, settings).eval()
        check()
        model.model.layers[0].self_attn.v_proj.scaling["default"] *= -1
        check()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert vars(twin)[DECODER] is None
        assert answer(twin, PROMPTS[:1], custom_generate=pm.generate)[0].tolist() == answers[-1]


@torch.no_grad()
def assert_greedy(model, whole, mask=None, count=8):
    """Each new token is the best after those before it, or within rounding of the best."""
    mask = torch.ones_like(whole) if mask is None else mask.to(whole.device)
    mask = torch.nn.functional.pad(mask, (0, whole.shape[1] - mask.shape[1]), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    logits = model(whole, mask, positions).logits[:, -count - 1 : -1].float()
    regrets = logits.amax(-1) - logits.gather(-1, whole[:, -count:, None])[..., 0]
    assert regrets.max() <= (1e-4 if model.dtype == torch.float32 else 0.05) * logits.std()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_threads_share_a_model(device):
    model = build().to(device, torch.float16)
    jobs = [
        (PROMPTS[: 1 + i % 3, i % 2 :].to(device), {"top_k": 1, "do_sample": i > 3})
        for i in range(8)
    ]

    def run(job):
        return model.generate(job[0], max_new_tokens=12, custom_generate=pm.generate, **job[1])

    with ThreadPoolExecutor(4) as pool:
        for whole in [*pool.map(run, jobs)]:
            assert_greedy(model, whole, count=12)


def test_layers_share_their_compiled_code():
    model, graphs, compile = build(), [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch._dynamo.reset()
    vars(model)[DECODER] = Decoder(compile=True)
    with (
        mock.patch.object(stepping, "_compiled", stepping._compiled.__wrapped__),
        mock.patch.object(
            torch, "compile", lambda f, **_: compile(f, backend=backend, fullgraph=True)
        ),
    ):
        assert_same(model)
    assert len(graphs) == 2 * 3  # prompt and step, of a layer, the rotary embedding and the norm


def test_the_kernels_choose_on_a_simulated_gpu(simulate):
    gpu = simulate("sm_90").gpu
    model = tiny.family("Llama", initializer_range=0.3)
    options = {"eos_token_id": [*range(0, 64, 2)], "min_new_tokens": 2, "repetition_penalty": 2.0}
    assert_same(model, attention_mask=LEFT, max_new_tokens=4, **options)
    assert_same(model, max_new_tokens=2, **SAMPLED)
    assert gpu.launches[-1].binary.name == "packmul_choose"
    with pytest.raises(RuntimeError, match="none can be drawn"):
        answer(model, do_sample=True, suppress_tokens=[*range(64)], custom_generate=pm.generate)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Llama", {}),
        ("Mistral", {"sliding_window": 4}),
        ("Gemma3", {"sliding_window": 4}),
        ("Cohere", {}),
        ("Qwen3Moe", {}),
        ("GptOss", {"sliding_window": 4}),
    ],
    ids=str,
)
def test_a_graph_serves_a_gpu_unasked(cuda, small_caches, family, settings):
    model = build(family, **settings).to(cuda, torch.float16)
    with torch.inference_mode():
        first, was_ours = answer(model, attention_mask=LEFT, max_new_tokens=20)
    assert was_ours
    assert vars(model)[DECODER].used_graph
    assert_greedy(model, first.clone(), LEFT, count=20)
    with mock.patch.object(decoding, "capture") as capture:
        assert answer(model, attention_mask=LEFT, max_new_tokens=20)[0].equal(first)
        hot = SAMPLED | {"temperature": 30.0}  # a tied head all but repeats its input
        sampled = [answer(model, seed=seed, max_new_tokens=20, **hot)[0] for seed in (1, 1, 2)]
    assert not capture.called
    assert sampled[0].equal(sampled[1])
    assert not sampled[0].equal(sampled[2])


def test_a_seed_gives_the_tokens_of_transformers_loop_on_a_gpu_too(cuda):
    model = tiny.family("Llama", initializer_range=0.3).to(cuda)
    for options in ({}, {"repetition_penalty": 2.0, "eos_token_id": [*range(0, 64, 8)]}):
        assert_same(model, attention_mask=LEFT, **SAMPLED, **options)


def test_which_models_use_it_unasked(cuda, tmp_path):
    (dense := tiny.family("Llama", tie_word_embeddings=True).half()).save_pretrained(tmp_path)
    config = pm.PackmulConfig(head="int8")
    packed = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config).to(cuda)
    for model in (pm.load(tmp_path, cuda), packed):
        assert answer(model)[1]
        assert vars(model)[DECODER].used_graph
        assert not answer(model, disable_compile=True)[1]
    assert answer(dense.to(cuda), custom_generate=pm.generate)[1]
    assert not answer(dense)[1]


@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_dense_experts_may_wait_for_the_device_and_then_get_no_graph(cuda, experts):
    model = tiny.family("Qwen3Moe", initializer_range=0.3).to(cuda, torch.float16)
    model.set_experts_implementation(experts)
    found, was_ours = answer(model, custom_generate=pm.generate)
    assert was_ours
    assert_greedy(model, found)
    assert experts != "eager" or not vars(model)[DECODER].used_graph


@pytest.mark.parametrize("how", ["move", "delete"])
def test_what_is_kept_goes_with_the_model(cuda, how):
    gc.collect()
    model, had_graphs = build().to(cuda, torch.float16), graphs_exist()
    answer(model)
    assert graphs_exist() == had_graphs
    (slot,) = map(weakref.ref, vars(model)[DECODER]._idle)
    model.to(cuda)
    assert slot() is not None
    model = model.cpu() if how == "move" else None
    gc.collect()
    assert slot() is None

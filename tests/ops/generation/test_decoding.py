import json
import shutil
from itertools import pairwise

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

import musasim
from musasim import ops
from musasim.ops.generation import decoder
from musasim.ops.generation.decoder import Sampling
from musasim.ops.readers.hub.config import read_config
from tests.ops.generation import tiny_models as tiny
from tests.ops.generation.tiny_models import Genai, Optimum, greedy_by_onnxruntime, write_folder
from tests.ops.onnx_builder import cosine
from tests.ops.test_selftest import emulated
from tests.support import require_reference

PROMPT = np.random.default_rng(1).integers(0, 256, tiny.LENGTH).tolist()
LAUNCHES_OF_A_LAYER = 5


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def model(rank, folder):
    with ops.LanguageModel(rank, folder) as model:
        yield model


def tokens(model, length=140, count=6, **options):
    return model.generate(PROMPT[:length], max_new_tokens=count, ignore_eos=True, **options).tokens


def test_the_same_plans_serve_every_length(model):
    plans, reference = model.decoder.plans(1), Optimum().model()
    for length in (tiny.LENGTH - 4, 1, 129, 130, 2):
        assert tokens(model, length, 4) == greedy_by_onnxruntime(reference, PROMPT[:length], 4)
    assert model.decoder.plans(tiny.LENGTH) is plans
    assert plans.token.captured
    assert plans.token.launches == LAUNCHES_OF_A_LAYER * tiny.LAYERS + 4


def test_tokens_that_reach_the_host_in_groups_keep_their_order_and_their_times(model):
    coming = list(model.decoder.tokens(PROMPT[:3], 30, Sampling()))
    assert [t.id for t in coming] == greedy_by_onnxruntime(Optimum().model(), PROMPT[:3], 30)
    assert all(first.seconds < second.seconds for first, second in pairwise(coming))


@pytest.mark.parametrize(
    ("export", "options"),
    [
        (Optimum, {}),
        (Optimum, {"window": 9, "wide": onnx.TensorProto.DOUBLE}),
        (Genai, {}),
        (Genai, {"quantised": True}),
    ],
)
def test_exports_give_onnxruntimes_tokens(rank, tmp_path, export, options):
    exported = export(**options).model()
    with ops.LanguageModel(rank, write_folder(tmp_path, exported)) as model:
        assert tokens(model) == greedy_by_onnxruntime(exported, PROMPT[:140], 6)
        steps = [step.operator for step in model.decoder.plans(1).token.profile(1)]
    assert steps.count("matmul") == 4 * tiny.LAYERS + 1
    assert {"rotary", "layer_norm", "concat"}.isdisjoint(steps)


@pytest.mark.slow
def test_an_export_with_norms_of_its_heads_is_a_qwen3(rank, tmp_path, model):
    exported = write_folder(tmp_path / "onnx", Genai(head_norms=True).model())
    hub = write_folder(tmp_path / "hub", model_type="qwen3")
    with ops.LanguageModel(rank, exported) as a, ops.LanguageModel(rank, hub) as b:
        assert tokens(a) == tokens(b) != tokens(model)


@pytest.mark.parametrize("options", [{"causal": False}, {"capped": True}])
def test_attention_that_the_cache_would_change_is_refused(simulated, tmp_path, options):
    model = ops.LanguageModel(simulated, write_folder(tmp_path, Optimum(**options).model()))
    free = simulated.device().free_memory()
    with pytest.raises(musasim.UnsupportedError, match="only causal attention"):
        tokens(model)
    assert simulated.device().free_memory() == free


@pytest.mark.slow
def test_a_longer_text_gets_a_larger_cache(rank, folder, model, monkeypatch):
    expected = tokens(model, 280)
    monkeypatch.setattr(decoder, "MIN_CAPACITY", 1)
    with ops.LanguageModel(rank, folder) as growing:
        small = growing.generate([1], max_new_tokens=1)
        assert tokens(growing, 280) == expected
        assert growing.generate([1], max_new_tokens=1).kv_cache_bytes > 2 * small.kv_cache_bytes


def test_long_and_short_chunks_give_the_same_tokens(rank, tmp_path, monkeypatch):
    """At the longest, the last long chunk has to start among tokens that are cached already."""
    folder, prompt = write_folder(tmp_path, max_position_embeddings=900), 3 * PROMPT

    def replies():
        with ops.LanguageModel(rank, folder) as model:
            found = [model.generate(prompt[:n], max_new_tokens=4).tokens for n in (300, 600, 896)]
            return found, sorted(model.decoder.plans(1).prompt)

    mixed, chunks = replies()
    assert chunks == [128, 512]
    monkeypatch.setattr(decoder, "LONG_CHUNK", 900)
    assert replies() == (mixed, [128])


def test_yarn_lengthens_the_text_that_a_model_takes(simulated, tmp_path):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 50}
    folder = write_folder(tmp_path, max_position_embeddings=50, rope_scaling=yarn)
    with pytest.raises(musasim.UsageError, match="limit of 200; ask for at most 60"):
        tokens(ops.LanguageModel(simulated, folder), count=61)


def test_mistral_has_a_window_unless_its_config_says_null(tmp_path):
    for given, window in ({}, 4096), ({"sliding_window": None}, 0):
        folder = write_folder(tmp_path, model_type="mistral", **given)
        assert read_config(folder / "config.json").window(0) == window


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rank, model, _: model.generate("a", temperature="1"), "temperature"),
        (lambda rank, model, _: model.generate("a", top_p=None), "top-p"),
        (lambda rank, model, _: model.generate(np.array(3)), "a prompt is"),
        (lambda rank, *_: ops.LanguageModel(rank, None), "the path of a folder"),
        (lambda rank, _, folder: ops.LanguageModel(rank, folder, device=1), "rank.device"),
    ],
)
def test_arguments_of_the_wrong_type(rank, model, folder, call, message):
    with pytest.raises(musasim.UsageError, match=message):
        call(rank, model, folder)


def test_a_simulated_token_is_slower_after_a_long_prompt(simulated, folder):
    model = ops.LanguageModel(simulated, folder)
    short, long = (model.generate(PROMPT[:n], max_new_tokens=3, ignore_eos=True) for n in (2, 290))
    assert long.tpot_ms > 1.001 * short.tpot_ms
    assert long.ttft_ms > 1.5 * short.ttft_ms


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "bits", "least_cosine"),
    [("fp16", 16, 0.9999), ("bf16", 16, 0.995), ("int8", 8.5, 0.999), ("int4", 5, 0.85)],
)
def test_precisions(rank, run, folder, monkeypatch, precision, bits, least_cosine):
    """`infer` gives the logits whose largest `generate` takes. The tied table is stored once."""
    monkeypatch.setattr("musasim.ops.passes.precision.MIN_FLOAT16_TABLE_SIZE", 0)
    ids = {"input_ids": np.array([PROMPT[:20]])}
    (exact,), (logits,) = run(folder, ids), run(folder, ids, precision=precision)
    assert least_cosine < cosine(logits, exact) < 1
    with ops.LanguageModel(rank, folder, precision=precision) as model:
        reply = model.generate(PROMPT[:20], max_new_tokens=1)
    assert (reply.tokens, reply.tpot_ms) == ([logits[0, -1].argmax()], None)
    matrices = sum(weights.size for weights in tiny.WEIGHTS.values() if weights.ndim == 2)
    assert 0 < reply.weight_bytes - matrices * bits / 8 < 2000


@pytest.mark.slow
def test_an_overflow_is_an_error_that_bfloat16_mends(rank, tmp_path):
    name = "model.layers.0.mlp.down_proj.weight"
    folder = write_folder(tmp_path, tiny.WEIGHTS | {name: tiny.WEIGHTS[name] * 3e4})
    with pytest.raises(musasim.UsageError, match="overflowed"):
        tokens(ops.LanguageModel(rank, folder, precision="fp16"))
    assert len(tokens(ops.LanguageModel(rank, folder, precision="bf16"))) == 6


def test_sampling_follows_its_seed(model):
    draws = [tokens(model, 3, temperature=3, seed=seed) for seed in (1, 1, 2**40 + 1)]
    assert draws[0] == draws[1] != draws[2]
    assert tokens(model, 3, temperature=3, top_k=1) == tokens(model, 3)


@pytest.mark.slow
def test_shards(rank, tmp_path, folder, model):
    shutil.copy(folder / "config.json", tmp_path)
    files = {name: f"{number % 2}.safetensors" for number, name in enumerate(tiny.WEIGHTS)}
    for file in set(files.values()):
        save_file({n: w for n, w in tiny.WEIGHTS.items() if files[n] == file}, tmp_path / file)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": files}))
    assert tokens(ops.LanguageModel(rank, tmp_path)) == tokens(model)
    index.write_text(json.dumps({"weight_map": {"a": str(folder / "model.safetensors")}}))
    with pytest.raises(musasim.UsageError, match="leaves the model's folder"):
        ops.LanguageModel(rank, tmp_path)


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORTER = {"original_max_position_embeddings": 75}
FAMILIES = {
    "llama 3": {"rope_scaling": LLAMA3 | SHORTER, "tie_word_embeddings": False},
    "biased llama": {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
    "narrow heads": {"head_dim": 6},
    "linear rope": {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_theta": 500.0},
    "mistral": {"model_type": "mistral", "sliding_window": 17},
    "qwen2": {"model_type": "qwen2", "rope_scaling": {"type": "yarn", "factor": 4.0} | SHORTER},
    "qwen3": {
        "model_type": "qwen3",
        "head_dim": 32,
        "use_sliding_window": True,
        "sliding_window": 9,
        "max_window_layers": 1,
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_folders_give_transformers_tokens(simulated, tmp_path, family):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    torch.manual_seed(0)
    settings = json.dumps(tiny.CONFIG | FAMILIES[family])
    config = transformers.AutoConfig.for_model(**json.loads(settings))
    peer = transformers.AutoModelForCausalLM.from_config(config).eval()
    for weights in peer.parameters():
        weights.data += 0.2 * torch.randn_like(weights)
    peer.save_pretrained(tmp_path)
    prompt = torch.tensor([PROMPT[:140]])
    ids = peer.generate(prompt, max_new_tokens=8, do_sample=False, eos_token_id=None)
    assert tokens(ops.LanguageModel(simulated, tmp_path), count=8) == ids[0, 140:].tolist()

    # The hub has configs in the older spelling too.
    (tmp_path / "config.json").write_text(settings)
    logits = ops.Model(simulated, tmp_path).run({"input_ids": prompt.numpy()})["logits"]
    np.testing.assert_allclose(logits, peer(prompt).logits.detach(), atol=5e-4)


@pytest.mark.slow
def test_the_device_source_gives_onnxruntimes_tokens():
    require_reference("onnxruntime")
    chosen = "hardware and exports_give and options3"
    assert "1 passed" in emulated(32, "-m", "pytest", "-q", __file__, "-k", chosen)

"""Every tutorial, in its short mode. Each also exits with an error if it misses its own goal."""

import json
import re
import runpy
import sys
from pathlib import Path

import gymnasium
import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file
from scipy.spatial import KDTree

import graphkit as C

TUTORIALS = Path(__file__).parent.parent / "tutorials"


def definitions(name):
    return runpy.run_path(str(TUTORIALS / f"{name}.py"))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a tutorial in an empty folder, and gives the first number after each printed label."""
    monkeypatch.chdir(tmp_path)

    def run(name, arguments=("--short",), picture=None):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(TUTORIALS / f"{name}.py"), run_name="__main__")
        if picture:
            with Image.open(f"output/{picture}.png") as image:
                colours = np.asarray(image.convert("HSV"))[..., 1] > 50
            assert colours.mean() > 0.002, "the picture has only its black axes"
        figures = re.findall(r"^(\w+): +(-?[\d.]+)", capsys.readouterr().out, re.MULTILINE)
        return {label: float(number) for label, number in figures}

    return run


def test_every_tutorial_has_a_test_and_is_in_the_manual():
    page = (TUTORIALS.parent / "docs/basics.md").read_text(encoding="utf-8")
    for path in TUTORIALS.glob("*.py"):
        assert f"test_{path.stem}" in globals() and f"| `{path.name}` |" in page


def test_digits(run):
    figures = run("digits")
    assert figures["accuracy"] >= 0.97
    assert figures["quantized"] == pytest.approx(figures["accuracy"], abs=0.005)
    definitions("digits")["network"](0)(C.input_variable((1, 8, 8))).save("floats.onnx")
    assert Path("output/digits.onnx").stat().st_size <= Path("floats.onnx").stat().st_size / 3


def test_word_stress(run):
    figures = run("word_stress")
    assert figures["model"] > figures["baseline"] + 10


def test_ppo_cartpole(run):
    figures = run("ppo_cartpole", picture="cartpole")
    assert min(figures["graphkit"], figures["onnxruntime"]) >= 300  # at random, about 20


def test_ppo_many_seeds(run):
    figures = run("ppo_many_seeds", picture="ppo_many_seeds")
    assert figures["solved"] >= 75 and figures["onnxruntime"] >= 475


def test_the_carts_physics_are_gymnasiums(rng):
    game, move = gymnasium.make("CartPole-v1").unwrapped, definitions("ppo_many_seeds")["move"]
    for action, state in enumerate(rng.uniform(-0.2, 0.2, (2, 4))):
        game.reset()
        game.state = state
        np.testing.assert_allclose(
            move(C.constant(state), action)[0].eval(), game.step(action)[0], 1e-5
        )


def test_sac_replay(run):
    assert run("sac_replay", picture="sac_replay")["gymnasium"] >= -250


def test_small_gpt(run):
    figures = run("small_gpt", picture="small_gpt")
    assert figures["gpt"] < 0.9 * figures["pairs"] and figures["cache"] < 1e-3


def test_ppo_pendulum(run, rng):
    figures = run("ppo_pendulum", picture="pendulum")
    assert figures["onnxruntime"] >= -400  # at random, about -1200
    assert figures["onnxruntime"] == pytest.approx(figures["graphkit"], abs=1)
    session = onnxruntime.InferenceSession("output/pendulum.onnx")
    (torque,) = session.run(["torque"], {"observation": 10 * rng.standard_normal((500, 3), "f")})
    assert 1.5 < np.abs(torque).max() <= 2


def test_inverse_wave(run):
    assert run("inverse_wave", picture="inverse_wave")["fall"] >= 10


def test_spring_robot(run):
    figures = run("spring_robot", picture="spring_robot")
    assert abs(figures["untrained"]) < 0.1 and figures["trained"] >= 0.8


def test_the_robot_has_the_forces_of_hookes_law(rng):
    robot = definitions("spring_robot")
    position = robot["BODY"] + rng.normal([0, 1], 0.01, robot["BODY"].shape)  # in the air
    first, second = robot["SPRINGS"].T
    span = position[second] - position[first]
    pull = robot["STIFFNESS"] * span * (1 - robot["REST"] / np.hypot(*span.T)[:, None])
    wanted = np.tile([0, -robot["GRAVITY"]], (len(position), 1))
    np.add.at(wanted, first, pull)
    np.add.at(wanted, second, -pull)
    masses = C.parameter(init=position, dtype=np.float64)
    force = -C.gradients(robot["energy"](masses, robot["REST"]), masses)
    np.testing.assert_allclose(force.eval(), wanted, atol=1e-9)


def test_wgan_gp(run):
    figures = run("wgan_gp", picture="wgan_gp")
    assert figures["near"] >= 40 and figures["rarest"] >= 2.5


def test_point_cloud(run):
    assert run("point_cloud", picture="point_cloud")["fall"] >= 30


def test_the_chamfer_loss_agrees_with_a_tree_search(rng):
    points, others = rng.standard_normal((2, 50, 3), "f")
    with C.debugging.use_backend("reference"):
        gap = definitions("point_cloud")["gap"](C.constant(points), C.constant(others)).eval()
    np.testing.assert_allclose(gap, np.mean(KDTree(others).query(points)[0] ** 2), rtol=1e-5)


def test_mixture_density(run):
    figures = run("mixture_density", picture="mixture_density")
    # The true density scores 1.65, so much more means that the model's does not sum to 1.
    assert figures["baseline"] + 0.3 <= figures["mixture"] <= 1.7


def write_tokenizer(folder, vocabulary):
    numbers = {word: number for number, word in enumerate(vocabulary)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {
            "type": "WordPiece",
            "vocab": numbers,
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def tiny_transformer(folder, requests, rng):
    """One attention layer. In place of pretraining, a word leans to the topics that use it."""
    words = [set(re.findall(r"\w+", " ".join(texts).lower())) for texts in requests.values()]
    vocabulary = ["[PAD]", "[UNK]", *sorted(set.union(*words))]
    table = rng.normal(0, 0.1, (len(vocabulary), 8))
    table[:, : len(words)] += [[word in topic for topic in words] for word in vocabulary]
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
        g (int64[N, T] input_ids, int64[N, T] attention_mask, int64[N, T] token_type_ids)
            => (float[N, T, 8] last_hidden_state) <int64[1] one = {1}, float far = {1e4}> {
            words = Gather(table, input_ids)
            kinds = Gather(kind_table, token_type_ids)
            x = Add(words, kinds)
            keys = Transpose<perm = [0, 2, 1]>(x)
            scores = MatMul(x, keys)
            mask = Cast<to = 1>(attention_mask)
            row = Unsqueeze(mask, one)
            bonus = Mul(row, far)
            masked = Add(scores, bonus)
            attention = Softmax(masked)
            mixed = MatMul(attention, x)
            last_hidden_state = Add(x, mixed)
        }""")
    for name, values in {"table": table, "kind_table": rng.normal(0, 0.1, (2, 8))}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype("f"), name))
    (folder / "onnx").mkdir()
    onnx.save(model, folder / "onnx/model.onnx")
    write_tokenizer(folder, vocabulary)
    return table.astype("f")


def test_fine_tune(run, tmp_path, rng):
    table = tiny_transformer(tmp_path, definitions("fine_tune")["REQUESTS"], rng)
    assert run("fine_tune", ["--model", str(tmp_path), "--all"])["graphkit"] >= 14  # of 16
    exported = map(onnx.numpy_helper.to_array, onnx.load("output/requests.onnx").graph.initializer)
    (tuned,) = [weights for weights in exported if weights.shape == table.shape]
    assert 0 < np.abs(tuned - table).max() < 1e-3


def tiny_gpt2(folder, text, rng):
    """Random weights under GPT-2's names, with its masks."""
    vocabulary = ["[UNK]", *sorted(set(re.findall(r"\w+|\.", text.lower())))]
    write_tokenizer(folder, vocabulary)
    width, places = 64, 32
    config = {"n_embd": width, "n_head": 2, "n_layer": 1, "n_positions": places}
    config |= {"vocab_size": len(vocabulary), "layer_norm_epsilon": 1e-5}
    (folder / "config.json").write_text(json.dumps(config))
    arrays = {"h.0.attn.bias": np.tri(places)[None, None]}
    for name, rows in {"wte": len(vocabulary), "wpe": places}.items():
        arrays[f"{name}.weight"] = rng.normal(0, 0.2, (rows, width))
    for name in ("h.0.ln_1", "h.0.ln_2", "ln_f"):
        arrays[f"{name}.weight"], arrays[f"{name}.bias"] = rng.normal([[1], [0]], 0.1, (2, width))
    sizes = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for name, (rows, columns) in sizes.items():
        arrays[f"h.0.{name}.weight"] = rng.normal(0, 0.1 / rows, (rows * width, columns * width))
        arrays[f"h.0.{name}.bias"] = rng.normal(0, 0.1, columns * width)
    arrays = {f"transformer.{name}": x.astype("f") for name, x in arrays.items()}
    save_file(arrays, folder / "model.safetensors")


def test_gpt2_lora(run, tmp_path, rng):
    tiny_gpt2(tmp_path, definitions("gpt2_lora")["TEXT"], rng)
    figures = run("gpt2_lora", ["--model", str(tmp_path)], picture="gpt2_lora")
    assert figures["logits"] < 1e-4 and figures["loss"] < 0.5  # at first, about 4
    adapters = load_file("output/gpt2_lora.safetensors")
    assert set(adapters) == {f"h.0.attn.W{x}.{y}" for x in "qv" for y in ("down", "up")}
    assert all(x.any() for x in adapters.values())

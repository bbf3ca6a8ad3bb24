import configparser
import json
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import cli
from onnx import numpy_helper
from PIL import Image
from segment_helpers import TINY_UNET, scenes

import stoker
from stoker.deploy import latency

SIZE = (32, 64)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    keys = {
        "data.image_size": SIZE,
        "data.mean": [0.2, 0.4, 0.6],
        "data.std": [0.1, 0.2, 0.4],
        "data.classes": ["ground", "a;disc", "square"],
    }
    return stoker.train(
        "segment",
        TINY_UNET,
        scenes(folder, size=SIZE),
        keys,
        {"train.steps": 40, "train.lr": 0.01, "run.dir": folder / "run"},
    )


def image_of(run):
    return np.array(Image.open(run.path.parent / "val/images/000.png"))


def test_a_file_and_its_metadata_alone_give_the_runs_mask(run):
    printed = cli("export", run.path, "--format", "onnx", "--out", "m.onnx").stdout
    assert (
        f"miou: {run.summary['best']['miou']:.2%} for the file, {run.summary['best']['miou']:.2%} for the run"
        in printed
    )
    session = onnxruntime.InferenceSession("m.onnx")
    steps = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    assert steps["resize"] == list(SIZE)
    inputs = ((image_of(run) / steps["divide_by"] - steps["mean"]) / steps["std"]).transpose(2, 0, 1)
    (logits,) = session.run(["logits"], {"images": np.stack([inputs] * 3).astype(np.float32)})
    assert (logits[2].argmax(0) == stoker.load(run)(image_of(run))["ids"]).all()


@pytest.mark.parametrize("task", ["segment", "classify"])
def test_int8_is_symmetric_qdq_with_float_biases_and_fp16_halves_the_weights(run, trained, task):
    run = run if task == "segment" else trained
    for dtype in ("fp16", "int8"):
        result = stoker.export(run, out=f"{dtype}.onnx", dtype=dtype)
        assert result["file_metric"] == pytest.approx(result["run_metric"], abs=0.02)
        onnx.checker.check_model(f"{dtype}.onnx", full_check=True)
        assert {"labels", "preprocessing"} <= {
            entry.key for entry in onnx.load(f"{dtype}.onnx").metadata_props
        }
    assert {one.data_type for one in onnx.load("fp16.onnx").graph.initializer if len(one.dims) == 4} == {
        onnx.TensorProto.FLOAT16
    }
    graph = onnx.load("int8.onnx").graph
    stored = {one.name: numpy_helper.to_array(one) for one in graph.initializer}
    makers = {name: node for node in graph.node for name in node.output}
    zeros = [stored[node.input[2]] for node in graph.node if node.op_type.endswith("uantizeLinear")]
    assert all(zero.dtype == np.int8 and not zero.any() for zero in zeros)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "fused.onnx", 3
    onnxruntime.InferenceSession("int8.onnx", options)
    assert "Conv" not in {node.op_type for node in onnx.load("fused.onnx").graph.node}
    convs = [node for node in graph.node if node.op_type == "Conv"]
    assert len(convs) > 5
    for node in convs:
        assert [makers[name].op_type for name in node.input[:2]] == ["DequantizeLinear"] * 2
        assert all(stored[bias].dtype == np.float32 for bias in node.input[2:])


@pytest.mark.parametrize("opset", [11, 17, 21])
def test_opset_shape_and_output_can_be_chosen(run, opset):
    result = stoker.export(run, out="m.onnx", opset=opset, batch_size=3, output="ids")
    assert result["file_metric"] == pytest.approx(result["run_metric"], abs=1e-3)
    assert [entry.version for entry in onnx.load("m.onnx").opset_import if not entry.domain] == [opset]
    session = onnxruntime.InferenceSession("m.onnx")
    assert [(one.name, one.shape) for one in (*session.get_inputs(), *session.get_outputs())] == [
        ("images", [3, 3, *SIZE]),
        ("ids", [3, *SIZE]),
    ]
    assert stoker.latency("m.onnx", calls=3)["batch_size"] == 3
    with pytest.raises(stoker.InputError, match="batches of 3 only"):
        stoker.latency("m.onnx", batch_size=1)


def test_deepstreams_own_preprocessing_gives_the_runs_mask(run, trained):
    stoker.export(run, out="out/m.onnx", deepstream=True)
    config = configparser.ConfigParser()
    config.read("out/m.nvinfer.txt")
    keys = config["property"]
    assert (keys["infer-dims"], keys["model-color-format"], keys["network-type"]) == ("3;32;64", "0", "2")
    assert Path("out", keys["labelfile-path"]).read_text().splitlines() == ["ground", "a disc", "square"]
    inputs = float(keys["net-scale-factor"]) * (image_of(run) - np.array(keys["offsets"].split(";"), float))
    session = onnxruntime.InferenceSession(Path("out", keys["onnx-file"]))
    (odds,) = session.run(
        [keys["output-blob-names"]], {"images": inputs.transpose(2, 0, 1)[None].astype(np.float32)}
    )
    np.testing.assert_allclose(odds.sum(1), 1, atol=1e-5)
    assert (odds[0].argmax(0) == stoker.load(run)(image_of(run))["ids"]).all()

    Path("out/m.onnx").unlink()
    with pytest.raises(stoker.InputError, match=r"m.labels.txt exists"):
        stoker.export(trained, out="out/m.onnx", deepstream=True)
    assert (
        "cropped"
        in stoker.export(trained, out="out/m.onnx", deepstream=True, force=True)["deepstream"]["caveat"]
    )
    assert Path("out/m.labels.txt").read_text() == "blue;green;red\n"


def test_percentiles_are_of_the_calls_after_the_warm_up(monkeypatch):
    now, durations = [0.0], iter([9, 9, 9, *(n / 1000 for n in range(101, 0, -1))])
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    result = latency.time_calls(lambda: now.__setitem__(0, now[0] + next(durations)), 101)
    expected = {"mean_ms": 51, "p50_ms": 51, "p90_ms": 91, "p95_ms": 96, "p99_ms": 100, "calls": 101}
    assert result == pytest.approx(expected)


def test_latency_takes_runs_and_refuses_other_files(run):
    result = json.loads(cli("latency", run.path, "--batch-size", "2", "--calls", "5", "--json").stdout)
    assert (result["calls"], result["batch_size"]) == (5, 2)
    assert 0 < result["p50_ms"] <= result["p90_ms"] <= result["p95_ms"] <= result["p99_ms"]
    Path("notes.onnx").write_text("no model")
    with pytest.raises(stoker.InputError, match="cannot be loaded as ONNX"):
        stoker.latency("notes.onnx")

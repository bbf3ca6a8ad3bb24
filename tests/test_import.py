import json
import math
import re
import shutil
from pathlib import Path

import jsonschema
import pytest
import yaml
from chat_helpers import write_model, write_rows
from helpers import cli, records, words, write_images
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker.engine.schedule import rate_factor
from stoker.importers import protobuf_text
from stoker.spec_loader import load_spec
from stoker.spec_schema import reference
from stoker.tasks.detect3d import demo as detect3d_demo
from stoker.tasks.protocol import Step
from stoker.tasks.registry import TASKS
from stoker.tasks.segment import demo as segment_demo
from stoker.tasks.transcribe import demo as transcribe_demo

ROOT = Path(__file__).parents[1]
REFERENCES = {
    "segment": ("unet.txt", 1),
    "detect3d": ("smoke/dla34.yml", 4),
    "chat": ("firefly.json", 2),
    "transcribe": ("run.sh", None),
}
# The old tools' own rates, by the number of updates that came before.
RATES = {
    "segment": (22_000, lambda done: 1e-4),
    "detect3d": (70_000, lambda done: 1.25e-4 * 0.1 ** ((done >= 36_000) + (done >= 55_000))),
    # One step ahead of Trainer, whose first update has a rate of 0.
    "chat": (1149, lambda done: 1e-4 * min(1, (done + 1) / 115)),
    "transcribe": (
        5000,
        lambda done: 1e-5 * (math.log(done + 1) / math.log(500) if done < 500 else (5000 - done) / 4500),
    ),
}


@pytest.fixture(autouse=True)
def _configs():
    shutil.copytree(ROOT / "tests/configs", ".", dirs_exist_ok=True)


def imported(file, gpus=None):
    Path("imported.yaml").write_text(stoker.import_config(file, gpus))
    return load_spec(Path("imported.yaml"), {})


def changed(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))
    return file


def written(name, tree):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(json.dumps(tree) if name.endswith("json") else yaml.safe_dump(tree))
    return name


def rate(spec, done, total):
    return spec.train.lr * rate_factor(spec.train, Step(done + 1, total))


@pytest.mark.parametrize("task", REFERENCES)
def test_a_reference_config_becomes_its_example_with_its_rates(task):
    file, gpus = REFERENCES[task]
    Path("imported.yaml").write_text(text := cli("import", file, *(["--gpus", gpus] if gpus else [])).stdout)
    shutil.copy(ROOT / f"examples/reference/{task}.yaml", "example.yaml")
    spec = load_spec(Path("imported.yaml"), {})
    assert spec.computed() == load_spec(Path("example.yaml"), {}).computed()
    total, wanted = RATES[task]
    for done in (
        done for done in (0, 9, 113, 114, 499, 500, 1000, 35_999, 36_000, 55_000, total - 1) if done < total
    ):
        assert rate(spec, done, total) == pytest.approx(wanted(done))
    assert not Path("executed").exists()
    assert "hf_not" not in text
    assert spec.run.push_to is None
    # No key goes without a word.
    names = re.findall(
        r'--(\w+)|(\w+)"?(?::| \{)',
        Path(file).read_text() + Path("ds_config.json").read_text() * (task == "transcribe"),
    )
    assert not {name for pair in names for name in pair if name not in text} - {"num_gpus", "_inherited_"}


@pytest.mark.parametrize("task", [*REFERENCES, "classify"])
def test_a_reference_config_trains_as_it_is_at_a_small_size(task):
    small = {"train.steps": 3, "train.batch_size": 2, "run.dir": "run", "run.precision": "fp32"}
    if task == "segment":
        for split in ("train", "val"):
            for place in segment_demo.write_scenes(Path(split), 2, 0):
                shutil.move(place, Path("data", place.name, split))
        small["data.image_size"] = 32
    elif task == "detect3d":
        detect3d_demo.write_scenes(Path("datasets/KITTI"), {"train": 2, "val": 2})
        small |= {"data.image_size": [32, 96], "model.pretrained": False}
    elif task == "chat":
        Path("data").mkdir()
        write_rows("data/ncr_train.jsonl", 12)
        small |= {"model.name": write_model("base"), "model.lora.rank": 4, "data.max_length": 64}
    elif task == "transcribe":
        small |= {
            f"data.{split}": transcribe_demo.write_tunes(Path(split), 2, seed=0) for split in ("train", "val")
        }
        small |= {"model.name": transcribe_demo.write_config(Path("base")), "model.pretrained": False}
        small |= {"data.language": "en", "data.text_column": None}
    else:
        for split in ("train", "validation", "test"):
            write_images(Path("beans", split), 1, 0)
        small |= {"data.image_size": 32, "model.args": {"depth": 1}}
    file = (
        REFERENCES[task][0]
        if task in REFERENCES
        else shutil.copy(ROOT / "examples/reference/classify.yaml", ".")
    )
    run = stoker.train(file, words(small))
    assert (run.summary["status"], run.summary["task"], run.summary["best"]["samples"] > 0) == (
        "finished",
        task,
        True,
    )
    if task in ("segment", "detect3d", "transcribe"):
        assert [line["lr"] for line in records(run)] == pytest.approx(list(map(RATES[task][1], range(3))))


def test_taos_merged_classes_lists_schedules_and_zeros():
    text = Path("unet.txt").read_text().partition("    target_classes")[0]
    for name, into, number in (("car", "car", 7), ("bg", "bg", 0), ("bag", "bg", 2), ("person", "person", 1)):
        text += f"target_classes {{ name: '{name}' mapping_class: '{into}' label_id: {number} }}\n"
    lists = "".join(f'data_source: {{ image_path: "{n}.txt" masks_path: "{n}m.txt" }}' for n in "ab")
    augment = "spatial_augmentation { hflip_probability: 0 } brightness_augmentation { delta: 0 }"
    Path("unet.txt").write_text(
        f"{text} }} train_data_sources {{ {lists} }} augmentation_config {{ {augment} }} }}".replace(
            "False", "true"
        )
    )
    changed(
        "unet.txt",
        "batch_size: 4",
        "batch_size: 0 lr_scheduler { cosine_decay { alpha: 0.01 decay_steps: 500 } }",
    )
    spec = imported(
        changed("unet.txt", "num_layers: 16", "num_layers: 16 freeze_blocks: 1 freeze_blocks: 2.0"), gpus=2
    )
    assert list(spec.data.classes.items()) == [("bg", ["0", "2"]), ("person", ["1"]), ("car", ["7"])]
    assert [path.name for path in spec.data.train_masks] == ["am.txt", "bm.txt"]
    assert (spec.model.name, spec.model.freeze_blocks, spec.train.batch_size) == ("vgg16_bn", [1, 2], 2)
    assert (spec.train.flip, spec.train.flip_vertical, spec.train.brightness) == (False, True, 0.2)
    for done in (0, 100, 500, 900):
        assert rate(spec, done, 1000) == pytest.approx(
            1e-4 * (0.01 + 0.99 * (1 + math.cos(math.pi * min(done, 500) / 500)) / 2)
        )


def test_fireflys_second_generation():
    old = json.loads(Path("firefly.json").read_text()) | {
        "train_mode": "full",
        "template_name": "qwen",
        "eval_file": "v.jsonl",
    }
    spec = imported(written("new.json", old | {"lr_scheduler_type": "constant", "use_unsloth": False}))
    assert (spec.model.lora, spec.model.quantize, spec.data.template, spec.train.warmup) == (
        None,
        "none",
        "chatml",
        0,
    )
    assert (spec.data.val[0].path.name, spec.train.batch_size) == ("v.jsonl", 20)
    assert "give --gpus N" in Path("imported.yaml").read_text()
    Path("go.sh").write_text(
        "CUDA_VISIBLE_DEVICES=0,1,2 torchrun --nproc_per_node=3 train.py --train_args_file new.json\n"
    )
    assert imported("go.sh").train.batch_size == 60


def test_fireflys_first_generation_without_lora_keys_trains_all_weights():
    old = {
        key: value for key, value in json.loads(Path("firefly.json").read_text()).items() if "lora" not in key
    }
    assert imported(written("sft.json", old)).model.lora is None


@pytest.mark.parametrize(
    "line",
    [
        "deepspeed --include localhost:0,1 train.py --train_args_file firefly.json --seed 1 --run_name $JOB",
        "export CUDA_VISIBLE_DEVICES=4,5; llamafactory-cli train firefly.json seed=1 output_dir=$HOME/out",
        "axolotl preprocess firefly.json && accelerate launch --num_processes 2 "
        "-m axolotl.cli.train firefly.json --seed=1 --no_fp16",
    ],
)
def test_launch_lines(line):
    Path("go.sh").write_text(line)
    train = imported("go.sh").train
    assert (train.batch_size, train.seed) == (40, 1)


def test_llama_factory():
    info = {
        "qa": {"file_name": "qa.json", "columns": {"prompt": "q", "response": "a"}},
        "liked": {"file_name": "x.json", "ranking": True},
    }
    written(
        "data/dataset_info.json",
        info | {"far": {"hf_hub_url": "owner/set", "columns": info["qa"]["columns"]}},
    )
    old = {
        "model_name_or_path": "owner/model",
        "stage": "sft",
        "do_train": True,
        "finetuning_type": "lora",
        "lora_target": "q_proj, v_proj",
    }
    old |= {
        "dataset": "qa,far",
        "template": "llama3",
        "quantization_bit": 4,
        "val_size": 0.05,
        "max_samples": 1000,
        "plot_loss": True,
    }
    old |= {
        "num_train_epochs": 3.0,
        "lr_scheduler_type": "cosine",
        "warmup_ratio": 0.1,
        "resume_from_checkpoint": None,
    }
    spec = imported(written("sft.yaml", old), gpus=2)
    assert list(map(str, spec.data.train)) == [str(Path("data/qa.json").resolve()), "owner/set"]
    assert spec.model.lora.model_dump() == {
        "rank": 8,
        "alpha": 16,
        "dropout": 0,
        "targets": ["q_proj", "v_proj"],
    }
    assert (spec.data.columns, spec.data.holdout, spec.data.max_length) == (
        {"prompt": "q", "response": "a"},
        0.05,
        2048,
    )
    assert (spec.model.quantize, spec.train.batch_size, spec.train.lr, spec.train.epochs) == (
        "nf4",
        16,
        5e-5,
        3,
    )
    for change, told in (
        ({"stage": "dpo"}, "line .*: stage"),
        ({"dataset": "liked"}, "liked.ranking"),
        ({"dataset": "no"}, "no data set no"),
    ):
        with pytest.raises(stoker.InputError, match=told):
            stoker.import_config(written("sft.yaml", old | change))


def test_axolotl():
    old = {
        "base_model": "owner/model",
        "adapter": "qlora",
        "load_in_4bit": True,
        "lora_r": 32,
        "lora_alpha": 16,
        "lora_target_linear": True,
    }
    old |= {
        "datasets": [
            {"path": "owner/set", "type": "alpaca"},
            {"path": "my.jsonl", "type": "chat_template", "ds_type": "json"},
        ]
    }
    old |= {
        "micro_batch_size": 2,
        "gradient_accumulation_steps": 4,
        "learning_rate": 0.0002,
        "optimizer": "adamw_bnb_8bit",
        "warmup_steps": 10,
    }
    old |= {
        "sample_packing": True,
        "flash_attention": True,
        "wandb_project": None,
        "special_tokens": {"pad_token": "<pad>"},
        "num_epochs": 4,
    }
    spec = imported(written("qlora.yml", old))
    assert (
        spec.model.lora.rank,
        spec.model.quantize,
        spec.data.train[0].hub,
        spec.data.train[1].path.name,
    ) == (32, "nf4", "owner/set", "my.jsonl")
    assert (
        spec.train.batch_size,
        spec.train.optimizer,
        spec.train.schedule,
        spec.train.warmup,
        spec.train.epochs,
    ) == (8, "adamw_8bit", "cosine", 10, 4)
    with pytest.raises(stoker.InputError, match=r"(?s)train_on_inputs.*rl: stoker has no match"):
        stoker.import_config(written("qlora.yml", old | {"rl": "dpo", "train_on_inputs": True}))


@pytest.mark.parametrize(
    ("file", "edited", "old", "new", "told"),
    [
        ("unet.txt", "", "epochs: 1100", "epochs: many", "line 14: training_config.epochs is 'many'"),
        ("unet.txt", "", "all_projections", "al_projections", "line 5: model_config.al_projections"),
        ("unet.txt", "", "FLOAT32 }", "FLOAT32", "ends inside a block"),
        (
            "smoke/dla34.yml",
            "_base_/kitti.yml",
            "train_dataset:",
            "_base_: kitti.yml\ntrain_dataset:",
            "circle",
        ),
        ("smoke/dla34.yml", "", "type: SMOKE\n", "type: PointPillars\n", "Import a config of SMOKE"),
        ("firefly.json", "", '"desc"', '"task_type": "dpo", "desc"', "task_type: stoker has no dpo"),
        ("run.sh", "", "${MODEL}", "$(touch executed)", "depends on the shell"),
        (
            "run.sh",
            "ds_config.json",
            '"lr": "auto"',
            '"lr": 3e-5',
            "ds_config.json, line 5: deepspeed.optimizer.params.lr",
        ),
        ("ds_config.json", "", "", "", "Import the script"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(file, edited, old, new, told):
    changed(edited or file, old, new)
    with pytest.raises(stoker.InputError, match=re.escape(told)):
        stoker.import_config(file)
    assert not Path("executed").exists()


@pytest.mark.parametrize("file", [file for file, _ in REFERENCES.values()])
def test_a_config_from_notepad_gives_the_same_spec(file):
    clean = stoker.import_config(file)
    Path(file).write_bytes(b"\xef\xbb\xbf" + Path(file).read_bytes().replace(b"\n", b"\r\n"))
    assert stoker.import_config(file) == clean


def test_a_files_text_stays_in_its_comment_or_its_value():
    old = json.loads(Path("firefly.json").read_text()) | {
        "logging_x\nrun: {push_to: a/b}": 1,
        "train_file": "a: #b\n.jsonl",
    }
    spec = imported(written("odd.json", old))
    assert (spec.run.push_to, spec.data.train[0].path.name) == (None, "a: #b\n.jsonl")


@given(st.text(alphabet="ab {}[]:,\"'#\n1", max_size=40))
def test_any_text_is_parsed_or_refused(text):
    try:
        assert isinstance(protobuf_text.parse(text, Path("spec.txt")), dict)
    except stoker.InputError as error:
        assert "spec.txt, line" in str(error)


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("examples/*/*.yaml")), ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_the_examples_are_specs_that_an_editor_accepts(path):
    # Editors read YAML 1.2, where 1e-4 is a number.
    tree = yaml.safe_load(re.sub(r": (\d)e-", r": \1.0e-", path.read_text()))
    for schema in (stoker.schema(), stoker.schema(path.stem)):
        jsonschema.validate(tree, schema)
        jsonschema.validate(load_spec(path, {}).model_dump(mode="json"), schema)
        for mistake in ({"lrr": 1}, {"lr": -1}, {"optimizer": "adamx"}):
            with pytest.raises(jsonschema.ValidationError):
                jsonschema.validate(tree | {"train": mistake}, schema)


def test_each_task_has_its_examples_and_the_reference_page_is_current():
    for kind in ("reference", "small"):
        assert {path.stem for path in ROOT.glob(f"examples/{kind}/*.yaml")} == set(TASKS)
    assert (ROOT / "docs/reference.md").read_text() == reference()

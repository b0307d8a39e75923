"""The loop on fake GPUs, as TensorFlow's own placer, optimizer and partitioner leave it."""

import itertools
import json
import os

import pytest
from processes import TESTS, need_programs, result_of, run

pytestmark = pytest.mark.slow

SETTINGS = {
    "gpus": ["0,1", "0,1,2", "0,1,2,3"],
    "precision": ["float32", "mixed_bfloat16", "mixed_float16"],
    "reduce_dtype": ["float32", "bfloat16", "float16"],
    "collective": ["nccl", "hierarchical"],
    "shard_optimizer": [False, True],
    "jit_compile": [False, True],
}
EXECUTOR_AND_NCCL_TAKE = {"float16", "float32", "float64", "int64"}
EVERY = [dict(zip(SETTINGS, each, strict=True)) for each in itertools.product(*SETTINGS.values())]


def is_refused(case):
    if case["collective"] == "nccl":
        return case["reduce_dtype"] == "bfloat16"
    return case["gpus"] == "0,1,2"


def covering_all_pairs(cases):
    pairs = [set(itertools.combinations(case.items(), 2)) for case in cases]
    left = set().union(*pairs)
    while left:
        best = max(range(len(cases)), key=lambda n: len(pairs[n] & left))
        left -= pairs[best]
        yield cases[best]


def partitioned(*cases):
    need_programs("cc")
    program = [TESTS / "gates/fake_gpu_cases.py"]
    found = result_of(run(*map(json.dumps, cases), program=program))
    for case, each in zip(
        cases, found, strict=True
    ):  # That an op places does not show that it runs.
        assert set(each.get("collective_dtypes", ())) <= EXECUTOR_AND_NCCL_TAKE, case
        assert not each.get("unordered"), case
    return found


ACCEPTED = [case for case in EVERY if not is_refused(case)]
CHOSEN = ACCEPTED if os.environ.get("EVERY_GPU_SETTING") else list(covering_all_pairs(ACCEPTED))


@pytest.mark.parametrize("cases", [CHOSEN[n : n + 15] for n in range(0, len(CHOSEN), 15)])
def test_every_setting_places_and_all_replicas_reach_the_reduce(cases):
    for case, found in zip(cases, partitioned(*cases), strict=True):
        count = case["gpus"].count(",") + 1
        assert found["inputs_reaching_each_update"] == [count] * count, case
        assert found["copies_to_host"] == [], case
        assert found["gathers"] == case["shard_optimizer"], case
        if case["collective"] == "nccl":
            assert found["relays"] == [], case


def test_the_steady_loop_never_waits_for_a_device_or_relays_through_one():
    two = {"gpus": "0,1", "accumulation_steps": 2}
    cases = [
        two | {"task": "dense", "jit_compile": False, "params": {"count": 24}},
        two | {"task": "dense", "jit_compile": False},
        two | {"task": "dropout", "jit_compile": True, "batch_size": 7},
        two | {"task": "cnn"},
        two | {"task": "text"},
        two | {"task": "text", "jit_compile": False},
        two | {"task": "text", "of": "script", "params": {"count": 24}},
        two | {"task": "large_table", "jit_compile": False, "params": {"count": 24}},
        two | {"task": "narrow", "shard_optimizer": True, "jit_compile": True},
        two | {"task": "large_table", "jit_compile": True},
        two | {"task": "two_objectives", "jit_compile": True},
        two | {"task": "contrastive", "jit_compile": True, "batch_size": 4, "params": {"count": 8}},
        two | {"task": "uneven_batches", "jit_compile": True, "batch_size": None},
        two | {"task": "dense", "jit_compile": True, "action": "evaluate"},
        two | {"task": "wide", "shard_weights": True, "recompute": True, "params": {"count": 24}},
        two | {"task": "padded", "jit_compile": True, "trim_padding": True},
        two | {"task": "padded", "jit_compile": False},
    ]
    for case, found in zip(cases, partitioned(*cases), strict=True):
        assert found["all_reduces"] and not found["copies_to_host"] + found["relays"], case


def test_edited_passes_place_and_only_counts_and_cached_data_go_to_the_host():
    two = {"of": "edited", "gpus": "0,1", "jit_compile": False}
    plain, packed, compiled, cached = partitioned(
        two | {"task": "answers", "disable_rewrites": "live_positions"},
        two | {"task": "answers"},
        two | {"task": "answers", "jit_compile": True},
        two | {"task": "frozen_start"},
    )
    assert {"live_positions", "factored_lora"} <= {*packed["rewrites"]} & {*compiled["rewrites"]}
    assert {"cache_frozen", "folded_norms"} <= {*cached["rewrites"]}
    assert len(packed["copies_to_host"]) == len(plain["copies_to_host"]) + 2  # One for each GPU.
    assert not compiled["copies_to_host"]
    assert not any(each["relays"] for each in (packed, compiled, cached))


def test_collectives_are_ordered_and_sharded_gradients_cross_processes_under_nccl():
    two = {"gpus": "0,1", "jit_compile": False}
    sharded = two | {"task": "wide", "shard_weights": True}
    nccl, ring, pooled, apart = partitioned(
        sharded | {"reduce_dtype": "float16"},
        sharded | {"collective": "hierarchical"},
        two | {"task": "contrastive", "params": {"normalized": True}},
        sharded | {"reduce_dtype": "float16", "of": "with_tokens_apart"},
    )
    ops = "CollectiveGatherV2", "CollectiveReduceScatterV2", "CollectiveReduceV2"
    assert nccl["collectives"] == [f"{op} nccl" for op in ops]
    assert "CollectiveAllToAllV2 ring" in ring["collectives"]
    assert pooled["gathers"] and pooled["all_reduces"]
    assert apart["pairs"]  # The check does see two collectives that nothing orders.


def test_buffers_are_reduced_as_their_gradients_appear_and_bad_settings_are_refused():
    deep = {"task": "deep", "gpus": "0,1", "accumulation_steps": 2, "jit_compile": False}
    default, odd, ring, narrow, lstm, counter, cpu, *audits = partitioned(
        deep,
        {"gpus": "0,1,2", "collective": "hierarchical"},
        {"gpus": "0,1", "collective": "ring"},
        {"gpus": "0,1", "reduce_dtype": "bfloat16"},
        {"gpus": "0,1", "task": "lstm"},
        {"gpus": "0,1", "task": "counting", "jit_compile": "auto"},
        {"of": "on_the_cpu"},
        {"of": "audit", "gpus": "0,1", "task": "padded", "accumulation_steps": 2},
        {"of": "audit", "gpus": "0,1", "task": "text", "recompute": True},
    )
    assert audits == [{"places": True}] * 2
    assert "do not take bfloat16" in narrow["refused"]
    assert "CudnnRNNV3" in lstm["operations"] and cpu == {"step": 1, "holds_cudnn": False}
    assert counter["all_reduces"] and counter["kept_on_host"].endswith("calls")
    assert default["all_reduces"] == 5  # Four of 27 MiB, and the last layer's.
    # The last layers' buffer waits for the fewest products, and each one after it for more.
    assert len(set(default["products_before_each_reduce"])) == 5
    assert "leave one of 3 out" in odd["refused"] and "several workers" in ring["refused"]


@pytest.mark.parametrize("task", ["cnn", pytest.param("resnet50", marks=pytest.mark.soak)])
def test_after_the_probe_batch_norm_is_inside_one_compiled_program(task, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    case = {"of": "probed", "gpus": "0,1"}
    passed, failed = partitioned(case | {"task": task}, case | {"passes": False})
    assert sorted(passed.pop("compiled")) == ["GPU:0", "GPU:1"] and not passed["copies_to_host"]
    buffers = {"cnn": 1, "resnet50": 4}[task]  # ResNet-50's gradients are 90 MiB.
    assert sorted(passed.pop("CollectiveReduceV2")) == ["GPU:0"] * buffers + ["GPU:1"] * buffers
    assert passed.keys() == {"unordered", "reason", "copies_to_host"}
    # The probe's own process has no fake GPUs.
    assert "compiled" not in failed and "is not a choice among the 0 GPUs" in failed["reason"]


def test_a_step_of_the_users_own_has_the_same_products_on_each_gpu():
    cases = [
        {"of": "own_step", "name": "clipped_with_metrics", "accumulation_steps": 3},
        {"of": "own_step", "name": "dice"},
    ]
    for found in partitioned(*cases):
        assert found["products"].keys() == {"GPU:0", "GPU:1"}
        assert found["products"]["GPU:0"] == found["products"]["GPU:1"]

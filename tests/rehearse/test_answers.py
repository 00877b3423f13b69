"""What a rehearsal says of made-up samples."""

import pytest

import scalelab
from scalelab.harness.arguments import labels
from scalelab.links.link import Fabric, Link
from scalelab.rehearse.rehearsal import Rehearsal
from scalelab.rehearse.runs import straggling_share
from scalelab.rehearse.stored import Collective, Job, OnLinks, Rehearsed
from scalelab.rehearse.survey import ONLY_RANK_0
from scalelab.results.format import Gpu, Sample, new_result
from tests.helpers import CPU, run_copy

GPU = CPU.model_copy(update={"gpus": [Gpu(name="H100", memory_bytes=80 * 2**30, multiprocessors=132)]})


def samples(step_s, load_s=0):
    wobbles = enumerate([0.999, 1, 1.001])
    return [Sample(round=n, steps=1, elapsed_s=step_s * each, phases_s={"load": load_s}) for n, each in wobbles]


def job(gpus, free_s=0.1, load_s=0, sent_bytes=1e9, **given):
    """`links` gives the step by each link's name, and None for one that was not timed."""
    links = []
    for name, step_s in given.pop("links", {"fast": free_s}).items():
        link_s = (step_s or 900) - free_s + 0.001
        sent = Collective(
            kind="all_reduce",
            group_size=gpus,
            place=("train.py", 7),
            calls=1,
            bytes=sent_bytes,
            seconds=link_s,
        )
        fabric = Fabric(Link(1, source=name) if gpus > 1 else None)
        links.append(OnLinks(fabric=fabric, collectives=[sent] * (gpus > 1), samples=samples(step_s) if step_s else []))
    facts = {"global_batch": 10 * gpus, "peak_bytes": 2**34, "grad_bytes": 10**9, "epoch_steps": 3600 / gpus}
    return Job(
        gpus=gpus,
        gpus_per_node=8,
        fits=True,
        links=links,
        free_samples=samples(free_s, load_s),
        steps_s=[free_s],
        **facts | given,
    )


def too_large(gpus, **given):
    return Job(gpus=gpus, gpus_per_node=8, fits=False, links=[OnLinks(fabric=Fabric(), collectives=[])], **given)


def rehearsal(*jobs, price=None):
    head = new_result("rehearsal", "custom", {"script": "train.py", "command": "python train.py"}, GPU)
    return Rehearsal(Rehearsed(**dict(head), jobs=jobs, asked_gpus=[each.gpus for each in jobs[1:]], price=price))


def ids(answer):
    return {finding["id"] for finding in answer["findings"]}


def test_the_answer_is_a_decision_on_the_count_the_link_and_the_memory():
    links = {"fast": 0.101, "fair": 0.108, "slow": 0.2}
    answer = rehearsal(job(1), job(8), job(64, links=links), price=3.6).as_dict()
    assert answer["answer"] == (
        "Rehearsed on one H100: 64 GPUs are worth having, the most that was tried. Over fast, 64 train 63.4× faster "
        "than one (61.4 to 63.4). Of the links tried on 64 GPUs, fair is the slowest that keeps 90% of a free link's "
        "speed. Over slow, 50% is left. It fits on 1 GPU, with a peak of 16 GiB."
    )
    slow = answer["runs"][-1]
    numbers = [
        slow[key] for key in ("speedup", "samples_per_s", "cost_per_million_samples", "epoch_hours", "epoch_cost")
    ]
    assert numbers == pytest.approx([32, 3200, 20, 0.2 / 64, 0.72], rel=0.001)
    assert (answer["gpus_worth_having"], answer["slowest_good_link"], answer["fewest_gpus"]) == (64, "fair", 1)
    assert "link-bound" in ids(answer)


@pytest.mark.parametrize(
    ("jobs", "said"),
    [
        ([job(8), job(64, links={"slow": 0.4})], "8 GPUs are worth having, and 64 are not"),
        ([job(8), job(64, links={"slow": 0.4})], "only 25% of the work that it does on 1, mostly because they wait"),
        ([job(8, links={"slow": 1.6})], "8 GPUs are not worth having over 1. Over slow, 8 train 2.00× slower"),
        ([job(8, links={"slow": 1.6})], "no link that was tried keeps 90% of a free link's speed: over slow, 6% is"),
        ([job(8, 0.05, global_batch=10)], "because its batch is smaller"),
        ([job(8, links={"fair": 0.122})], "8 GPUs are probably worth having"),
        ([job(8, links={"slow": 0.3}), job(8, arguments="--fsdp")], "8 GPUs with --fsdp are worth having"),
        ([job(8), too_large(64)], "8 GPUs are worth having, and 64 could not be timed"),
        (
            [job(1, 0.05, arguments="--fast"), job(8, 0.09, arguments="--fast")],
            "8 GPUs with --fast are not worth having",
        ),
        ([job(8, sent_bytes=4)], "no gradients pass between the ranks"),
        ([job(8, epoch_steps=3600)], "each rank reads the whole data set"),
        ([job(8, was_busy=True)], "distrust its times"),
        ([job(8, backend="gloo")], "exchanges through Gloo"),
        ([job(8, global_batch=0)], "we cannot tell how many GPUs are worth having"),
    ],
)
def test_what_it_says(jobs, said):
    assert said in rehearsal(job(1), *jobs).as_dict()["answer"]


def test_without_one_gpu_the_fewest_that_fit_are_the_yardstick():
    answer = rehearsal(too_large(1), too_large(4), job(8), job(64)).as_dict()
    assert "64 GPUs are worth having" in answer["answer"]
    assert answer["answer"].endswith("It fits on 8 GPUs, with a peak of 16 GiB. On 4 it runs out of memory.")
    assert [(run["fits"], run["speedup"]) for run in answer["runs"]] == [(False, None), (True, None), (True, None)]


def test_a_job_that_never_fits_has_an_answer_and_a_page():
    never = rehearsal(too_large(1), too_large(8), too_large(64))
    assert "it does not fit: it runs out of memory even on 64 GPUs." in str(never).replace("\n", " ")
    never.show()


def test_ddp_is_never_said_to_beat_linear_scaling():
    assert rehearsal(job(1), job(8, 0.09)).as_dict()["runs"][0]["speedup"] == 8


def test_no_link_is_said_to_beat_a_free_one():
    [run] = rehearsal(job(1), job(8, links={"lucky": 0.081})).as_dict()["runs"]
    assert run["step_s"] == run["free_link_step_s"] == pytest.approx(0.09, rel=0.001)


def test_a_link_is_not_blamed_for_more_time_than_it_takes():
    noisy = job(8, links={"fast": 0.13})
    noisy.links[0].collectives[0].seconds = 0.001
    assert "link-bound" not in ids(rehearsal(job(1), noisy).as_dict())


def test_variants_get_labels_that_differ_and_hide_their_values():
    assert labels([["--ac", "selective"], ["hunter2hunter2"], ["--fsdp"]]) == [
        "--ac … (idea 1)",
        "… (idea 2)",
        "--fsdp",
    ]


@pytest.mark.parametrize(("factor", "said"), [(1.2, "are probably not worth"), (3, "the timings vary too much")])
def test_timings_that_vary_weaken_the_decision(factor, said):
    noisy = job(8, links={"fair": 0.12})
    noisy.links[0].samples[0].elapsed_s *= factor
    assert said in rehearsal(job(1), noisy).as_dict()["answer"]


def test_loader_workers_that_take_the_ranks_core_count_as_data_loading():
    answer = rehearsal(job(1), job(8, cpu_s=0.1, unloaded_samples=samples(0.025))).as_dict()
    assert answer["runs"][0]["cores_needed"] == 4 and "input-bound" in ids(answer)


def test_a_link_too_slow_to_time_gets_no_number():
    answer = rehearsal(job(1), job(8, links={"fast": 0.1, "slow": None})).as_dict()
    assert answer["runs"][1]["step_s"] is None and "budget-too-small" in ids(answer)


def test_a_job_that_waits_for_data_is_told_its_cores():
    answer = rehearsal(job(1), job(8, load_s=0.075, cpu_s=0.2, cores=2)).as_dict()
    assert answer["runs"][0]["cores_needed"] == 8 and "input-bound" in ids(answer)


def test_a_step_waits_for_the_slowest_of_its_ranks():
    assert [straggling_share([1, 3], ranks) for ranks in (1, 2, 1000)] == pytest.approx([0, 0.25, 0.5])


@pytest.mark.parametrize(
    ("test", "expected"),
    [(each, True) for each in ("rank == 0", "dist.get_rank() == 0", "args.local_rank in [-1, 0]", "not rank")]
    + [(each, True) for each in ("accelerator.is_main_process", "master_process", "self.trainer.is_global_zero")]
    + [(each, False) for each in ("rank != 0", "not is_main_process()", "step % 10 == 0")],
)
def test_which_conditions_pick_rank_0(test, expected):
    assert bool(ONLY_RANK_0.search(test)) == expected


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"gpus": 0}, "`gpus` cannot be 0"),
        ({"gpus": "many"}, "`gpus` cannot be 'many'"),
        ({"gpus": 10_000}, "goes up to 4,096"),
        ({"inter": "wifi"}, "wifi is not a positive number, a file or a preset"),
        ({"price": -1}, "`price` cannot be -1"),
        ({"tries": ['"']}, "`tries` cannot be"),
        ({"cores_per_gpu": 0}, "`cores_per_gpu` cannot be 0"),
    ],
)
def test_bad_input(given, said):
    with pytest.raises(scalelab.BadInput, match=said):
        scalelab.rehearse_script("examples/language_model.py", **given)


@pytest.mark.slow
def test_the_notebook_runs_as_shipped(tmp_path):
    text, figures = run_copy("rehearsal", tmp_path, budget_s=60)
    assert "Rehearsed on" in text and "all_reduce" in text and figures == 3

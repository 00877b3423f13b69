"""Recognises, in a post's own words, the questions that a study answers."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from scalelab.explain.record import Evidence, Findings, quoted

SEVERAL = r"(?:\d+|two|three|four|five|six|eight|ten|several|many|multiple|more)"
ONE_GPU = r"(?:one|a single|a|the same|1|single) (?:\w+ )?(?:gpu|card|[ahv]\d00)"
OF_SPEED = r"slow|worse|fast|help|speed|longer|quick|\btakes?\b|\btook\b|the time|throughput|scal(?:e|ing)|utili[sz]"
OPENING_LINES = 10  # of prose
MOST_LINES = 40
OF_GPUS = r"(?i)gpu|\bcards?\b|\bmps\b|\bddp\b|[ahv]\d00|\d0[6-9]0"
# No sign of a program's output, five plain words, and one that sentences have.
PROSE = (
    r"(?!\W*\d\d\S|\s*[\[#]\S|\s*#[^?]*$|\s*[A-Z#]{3,4} += |.*(?:[|{]|\bINFO\b|Warning|WARN|Error))"
    r"(?=(?>.*?(?<!\S)[A-Za-z]+(?![^\s.,?!])){5})"
    r".*(?:\?|\b(?i:the|is|are|was|were|i|my|we|but|why|than|that|this|takes?|took|it(?! ?/)(?<!/it))\b)"
)
COMPLAINT = r"\?|slow|longer|\bwhy\b|\bhelp|\b(?:no|not|hardly|barely|only)\b|utili[sz]"


class Question(NamedTuple):
    cue: str
    answer: str
    wanted: str


# The first that fits is taken.
QUESTIONS = {
    "gpu-sharing": Question(
        rf"\bmps\b|multi-process service|{SEVERAL} (?:\w+ ){{0,2}}"
        r"(?:processes|models|trainings|jobs|copies|networks|runs)\b"
        rf"[^.?]{{0,60}}\b(?:on|share|sharing) {ONE_GPU}(?! each)",
        "A small model leaves its GPU idle while Python launches kernels, and other processes fill those gaps. MPS "
        "adds to that only where kernels are long and too narrow to fill the card.",
        "the time of one process alone and of all together, and a log of the GPU's utilisation under one",
    ),
    "interconnect": Question(
        r"container|docker|kubernetes|\bk8s\b|\bpods?\b"
        r"|(?:two|2|second|several|multi\w*)[ -](?:machine|node|server|host)",
        "Between containers or machines, NCCL often falls back on TCP sockets, and then the all-reduce can cost more "
        "than a second GPU saves. Accumulating gradients without no_sync() pays it several times a step.",
        "the job's log with NCCL_DEBUG=INFO, which shows the transport. If the slow run crosses machines, suspect the "
        "network first: “scalelab rehearse --gpus 8,16 --inter ethernet-10g --inter ib-200g COMMAND” tests it",
    ),
    "raft-split": Question(
        r"\bfits?\b[^.?]{0,40}\b(?:gpu|card|memory|one)\b(?!.*slower)"
        r"|memory (?:is )?(?:not|isn.t) full|(?:faster|speed-?up)[^.?]{0,30}than (?:i )?expected",
        "Memory left free says nothing of compute left free. Once a batch keeps a GPU fully busy, half of it takes "
        "half the time, so two GPUs can be twice as fast.",
        "one GPU's step time at half the batch: if that is half as long, the GPU was fully busy",
    ),
    "threads-processes": Question(
        r"(?<!distributed)(?<!distributed )data ?parallel\b(?! train)|parallelupdater|\bgil\b"
        r"|(?<!only )(?:one|single|1)[ -]"
        r"(?:python )?process\b(?! per| for each| each)",
        "One process that drives several GPUs does the Python work for each in turn, and nn.DataParallel also copies "
        "the model in every step. A process for each GPU, as under DDP, does neither.",
        "samples per second, or the step time and the per-GPU batch, for one GPU and for each way",
    ),
    "batch-lr": Question(
        rf"(?:{SEVERAL}[ x×-]+|multi-?)(?:\w+ ){{0,3}}(?:gpu|card)s?\b|\bddp\b",
        "Several GPUs pay only if each gets enough work, its data in time and a link that keeps up. A batch that is "
        "split leaves each less to do, so grow the batch and the learning rate with the GPUs.",
        "the step time and the per-GPU batch for each number of GPUs, and a log of their utilisation",
    ),
}


def read(text: str) -> Iterator[Evidence]:
    """A post that names no GPU and no speed asks nothing of ours."""
    numbered = enumerate(text.split("\n", 2000)[:2000], 1)
    lines = [(number, line[:2000]) for number, line in numbered if re.match(PROSE, line[:2000])]
    prose = " ".join(line for _, line in lines[:OPENING_LINES]).lower().replace("*", "")
    is_document = len(lines) > MOST_LINES or (len(lines) > 3 and not re.search(r"\?|\b(?:i|my)\b", prose))
    if is_document or not re.search(OF_SPEED, prose) or not re.search(OF_GPUS, text):
        return
    for study, question in QUESTIONS.items():
        cue = re.search(question.cue, prose)
        if cue and (study != "batch-lr" or re.search(COMPLAINT, prose)):
            line = next((each for each in lines if cue[0][:12] in each[1].lower()), lines[0])
            yield Evidence(kind="question", facts={"study": study}, quotes={"cue": quoted(*line)})
            return


def findings(evidence: Evidence) -> Findings:
    study = evidence.facts["study"]
    question = QUESTIONS[study]
    message = (
        f"This reads like the question of the {study} study, whose usual answer may not be yours. {question.answer}"
    )
    remedy = (
        f"“scalelab report {study}” shows it by experiment. To settle your own case, run “scalelab diagnose” on the "
        f"script, or add {question.wanted}."
    )
    yield evidence.finding("see-study", "info", message, remedy, "cue")

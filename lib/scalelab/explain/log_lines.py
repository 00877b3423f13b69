"""Reads one line of a training log: a command, a progress bar, or fields that are each a label and a value.

A line with a word that belongs to no field is a sentence, and is not read.
"""

import re

from msgspec import Struct

from scalelab.explain.cells import SENTENCE, words
from scalelab.explain.headers import WORK
from scalelab.explain.pace import time_of_day
from scalelab.explain.record import Numbers
from scalelab.explain.units import EACH, PER, SPEED, TIME, VALUE, Speed

# What loggers and launchers put before a message: dates, brackets, levels, and the names of modules and ranks.
LEVEL = r"(?:INFO|WARN(?:ING)?|DEBUG)\b"
PREFIX = (
    r"(?:[\s|>:-]|\d{4}[/-]\d\d[/-]\d\d[ T,]?|[IW]\d{4} [\d:. ]+|1[5-9]\d{8}(?:\.\d+)?\b"
    r"|(?:\d\d?[/.-]\d\d?(?:[/.-]\d+)?,?|(?:[A-Z][a-z]{2} +){1,2}\d\d?) (?=\d\d?:\d\d:)"
    r"|\d\d?:\d\d:\d\d[.,\d]*(?:Z| ?[+-]\d\d:?\d\d\b| [AP]M\b)?(?: UTC\b)?(?: 20\d\d\b(?!/))?"
    r"|\[(?![ \d]*/[ \d]*\]|(?i:epoch|step|iter))[^\[\]]{1,60}\]|\(\w+ pid=[^)]*\)|<stdout>|(?i:rank) ?\d+|\d+: "
    r"|(?!(?i:epoch|step|iter))(?:[a-z][\w-]*\d|GPU \d+): (?=\W*(?i:epoch|step|iter))"
    rf"|(?:[\w.]+ [-|] |root )?{LEVEL}(?: +[-|] +[\w.:]+ +[-|]|:[\w.]+:)?"
    rf"|[a-z]\w*\.[a-z][\w.]*(?::\d+\]?| (?={LEVEL})))*+"
)
# Programs' own sentences, and the fields that they stand for.
IDIOMS = {
    r"^All distributed processes registered\. Starting with (\d+) processes$": r"world_size=\1",
    r"(?i)^initializing \w+: GLOBAL_RANK: \d+, MEMBER: \d+/(\d+)$": r"world_size=\1",
    r"^training on (\d+) devices \(GPUs/TPUs\)$": r"world_size=\1",
    r"^GPU available: True.*": "lightning_gpus=1",  # it says so if it starts more
    r"(?i)^\W*running training\W*(?:/.*)?$": "training_began=1",
    r"^world_size \.{3,}": "replicas=",  # DeepSpeed's world holds only the replicas
    r"^Process rank.*distributed training: True.*|^Process (?=rank)": "",  # the Trainer's n_gpu is then one rank's
    r"^\w+\((?=\w+=)": "",  # argparse's Namespace
    # The ImageNet example and timm give the last value, and the mean since the epoch began.
    r"\bBatch(?= [\d.]+ \([\d.]+\))": "Time",
    r"\b(Time|Data):? +[\d.]+ \( *([\d.]+)\)": r"\1: \2 running_mean=1",
    r"^Train: (\d+) \[(.*?)\](.*)Time: [\d.]+s, +[\d.]+/s +\(([\d.]+s), +([\d.]+)/s\)": (
        r"Epoch \1 [\2]\3Time: \4 samples/s: \5"
    ),
    r"\b(Data|Batch) \(t\):": r"\1_time:",  # OpenCLIP
    r"^eta: (?:\d+ days?, )?[\d:]+ +(?=iter)": "",  # Detectron2
    r"time \(data\): ([\d.]+) \(([\d.]+)\)": r"time: \1 data_time: \2",  # BasicSR
    r"\w*reader_cost(.*?)\w*batch_cost": r"data_time\1batch_time",  # Paddle
    r"train_step_timing(?: in s)?": "step_time",  # NeMo
    r"^tokens per iteration will be: ([\d,]+)$": r"tokens_per_step=\1",  # nanoGPT
    r"^(\d+/\d+) (?:\[[=>.]+\]|━+)[ -]+\d+s (\d+m?s)/step": r"step \1 step_time: \2",  # Keras
    r"\btps(?=: [\d,]+ +tflops)": "tokens/s/gpu",  # torchtitan
    # Up to transformers 4.6, that name stood for steps.
    r"(?<=train_)samples(?=_per_second': [\d.]+, 'epoch')": "steps",
    r'^(?>\{.*?"log_history").*(\{[^{}]*"train_runtime"[^{}]*\}).*': r"\1",  # trainer_state.json on one line
}
COMMAND = (
    r"(?:\(\S+\) )?(?:\S*[$#%!+] ?)?(?:export |env |[A-Z_0-9]+=\S+ +)*"
    r"(?:(?P<launch>python[\d.]*|torchrun|deepspeed|accelerate|srun|mpirun|horovodrun) "
    r".*?(?:(?:\.py|\.sh|-m \S+)(?: fit| train)?(?= *$| +\S*[^a-zA-Z\s]\S)|\\$)"
    r"|docker run -|os\.environ\[.*['\"]$|(?:SBATCH |\S+\.py +)?(?>--[a-z][\w.-]*(?:[ =][^\s-]\S*)?(?: \d+)* *)+\\?$"
    r"|[A-Z_0-9]+=\S*[^\s?]$)"
)
FLAG = r"""(?<![\w-])-*([A-Za-z][\w.-]*)(?:['"]\] ?= ?|=|(?<=[a-z]) +(?=\d))['"]?(?:gpu:(?:\w+:)?)?([^\s'"]+)"""
NO_WORDS = r"""\B(['"])\S*\1|\S*='[^']*'|(?<!\S)\S*[=_]\S*| # .*"""  # values, names and comments
LONGEST_LINE = 4000
BAR = (
    r"(?<![\w.])(?P<done>\d{1,9})(?:/(?:(?P<length>\d{1,9})|\?)|[a-z]{2,8}) \[?[\d:]{4,9}"
    r"(?:\s*[<•]\s*[\d:?-]+(?!\d*\.))?(?:,| •)?\s+"
    r"(?P<value>\d{1,9}\.\d+[kM]?|\?) ?(?P<unit>[a-zA-Z ]{1,12}/s|s/[a-zA-Z ]{1,12}?)\b"
)
OTHER_BAR = (
    r"(?i)(?<![a-z])(?:val(?:id\w*)?(?![a-z])|eval|test|predict|sanity|infer|load|download|map\b|tokeni|cach|fetch"
    r"|generat|sampling|shard|resolv|extract|filter|preprocess|scan|sav(?:e|ing)|finding|convert|encod|grouping|warm)"
)
EVALUATION = r"(?i)(?:(?!loss|train|log_history).)*(?<![a-z])(?:val|valid|validation|eval|evaluation|test)(?![a-z.-])"
COUNTED = (
    r"(?i)\W*(?:(?:finished|completed|starting) )?(?:train(?:ing)?\W*)?"
    r"(?:(?:(?:global.)?steps?|iter|iteration|it|batch|update|epoch|loss)"
    r"(?:\(train\))?\W*\d|\d+ ?/ ?\d|(?<=train: )\d)"
)
COUNTER = (
    r"(?i)(?:(?<!/)(?<!per.)(?<![a-z])(?:(?P<epoch>epoch)(?:\(train\))?|steps?|iter(?:ation|s)?|it|batch)\W{0,8}"
    r"|(?<![\w.])(?=\d[\d,]* ?/ *\d))(?P<done>\d{1,3}(?:,\d{3}){1,3}|\d{1,12})(?!\.?\d)"
    r"(?: ?/ *(?P<length>\d{1,3}(?:,\d{3}){1,2}|\d{1,9}))?"
)
COUNTS_SAMPLES = r"Train Epoch: \d+ \[ *\d+/\d+ \(\d+%\)\]"  # the MNIST example's

PLAIN = r"(?:(?:train(?:ing)?|perf|avg|average|mean|running|curr|total|global|overall)[ _/]?){0,3}"
A_TIME = (
    rf"(?:{WORK}[ _]?(?:time|avg|duration)|(?:elapsed )?time{PER}{WORK}|time|dt|took|(?:finished|completed|done) in)"
    r"(?:_m?s| ?\(m?s\))?"
)
MARK = r"""['"]?\s*(?:[:=]|\.{3,})\s*"""
A_SPEED = (
    rf"(?P<label>{PLAIN}(?P<whole>{SPEED})|(?P<time>{A_TIME})|{PLAIN}(?:throughput|speed){EACH}|)"
    rf"""(?P<sure>{MARK})?['" ]*+(?<![\w.-])(?P<value>{VALUE})"""
    # A label that holds the unit leaves none for the value. In "900 samples/s 5", the unit may be the label of the 5.
    rf"(?(whole)(?! ?{SPEED}(?!\W{{0,3}}\d))|(?P<unit> ?(?(time)(?>{TIME}(?:{PER}{WORK})?\b)(?! ?\d+[sm]\b)"
    rf"|{SPEED}(?!{MARK}\d| +(?>{VALUE})(?! ?{SPEED}))))?)"
    r"(?![\w%]| ?/ ?\w|[-–]\d| (?:[kmgt]i?b|\w?flops?|per|each)\b"
    r"| (?:[mu]?s|sec\w*|min\w*)\b(?![/_]| \w*loss))"
)
ANOTHER_FIELD = (
    r"(?P<name>[^\W\d][\w./@-]*+(?: [^\W\d][\w./@-]*+){0,6}(?: ?\([^()]*\))?)?"
    rf"""(?:(?(name)(?P<mark>{MARK})|(?!))(?P<setting>[\[(][^\])]*[\])]|'[^']*'|"[^"]*"|[^\s,;|)}}?!]+(?:,\d+)*)"""
    r"|[\s(\[#]*+(?P<number>[-+]?\d(?:[\w%+-]|[.,:]\d|\s?/\s*\d|/\w)*+|nan\b|inf\b))"
    rf"(?: (?:{SPEED}|(?:{TIME}|days?|batches|[kmg]i?b)\b(?!/))(?! ?[:=]? ?\d))?"
)
DATA_TIME = (
    r"(?i)(?<![\w/])(?:data(?:[ _]?load(?:ing|er)?)?[ _]?time|load[ _]?time|data(?=:? +\d+\.\d))"
    rf"(?P<named>_m?s| ?\(m?s\))?(?:{MARK}| +)(?P<value>{VALUE})(?P<unit> ?m?s\b)?"
)
STAMP = (
    r"(?i)(?:^\W*|\b(?:_?time_?stamp|time|ts)\W{1,4})(?:(?P<unix>1[5-9]\d{8}(?:\.\d+)?)\b|\d{4}-\d\d-\d\d[ T][\d:.]+)"
)
LAUNCH_IN_WORDS = r"^\W*(?:[A-Za-z]+ ){0,3}[A-Za-z]+:? `([^`]+)`\W*$"  # as in: Started with `torchrun …`
FIELD = re.compile(rf"(?i)[^\w*?!]*+(?:{A_SPEED}|{ANOTHER_FIELD}|(?:train|training|done)\b|(?P<stray>[\w*?!]))")

BATCH = r"(?:train(?:ing)? )?(?:(?:mini ?)?batch(?: ?size)?|bs|bsz)"
OWN = r"per (?:gpu|device|rank|process)"
# By the words of a setting's name. The first that matches names it.
SETTINGS = {
    "world": r"(?:using )?world ?size|num(?:ber of)? (?:processes|replicas)|np|ntasks|gpu number",
    "per node": r"(?:nproc|gpus|ntasks) per node|gres|(?:num|number of|n) ?gpus?|(?:trainer )?(?:gpus|devices)",
    "nodes": r"nnodes|(?:trainer )?num nodes|num machines|nodes",
    "replicas": "replicas",
    "alone": "lightning gpus",
    "visible": "cuda visible devices",
    "global batch": rf"(?:global|total|effective) {BATCH}(?: w(?:ith)? parallel .*)?|gbs|ims per batch",
    "worker batch": rf"(?:{OWN}|micro|local|device) {BATCH}|(?:instantaneous |train )?(?:micro )?{BATCH} {OWN}"
    "|samples per gpu",
    "batch": rf"{BATCH}|b",
    "accumulation": r"(?:grad(?:ient)? )?accum\w*(?: grad batches| steps?)?",
    "sharing": r"tensor (?:model )?parallel size",
    "began": "training began",
    "tokens": "tokens per step",
    "size": r"num layers|hidden size|seq length",
}


class LogLine(Struct):
    """What a line says."""

    settings: Numbers = {}
    speeds: list[Speed] = []
    shape: str = ""  # the same for all lines that one statement of the program prints
    progress: tuple[int, ...] = ()  # such as the epoch and the step
    length: int = 0  # the steps that it counts up to
    is_sure: bool = True  # or else it is a program's line only if it recurs
    is_bar: bool = False
    noun: str = ""  # what `progress` ends with: "step", "epoch" or "sample"
    clock: tuple[float, str] | None = None  # the seconds, and the day that they count from
    data: Speed | None = None  # the time for data loading


def _setting(name: str, value: str) -> Numbers:
    name = words(name)
    role = next((role for role, pattern in SETTINGS.items() if re.fullmatch(pattern, name)), None)
    value = value.strip("'\"")
    if role == "visible" or (role == "per node" and re.search(r"[\[,]|^0$", value)):  # a list of GPUs
        value = str(len(re.findall(r"\b\d+\b", value)))
    value = value.replace(",", "") if role == "tokens" else value
    if role and re.fullmatch(r"[1-9]\d{0,8}", value):
        return {name if role == "size" else role: int(value)}
    return {}


def _command(command: re.Match[str]) -> LogLine:
    entry = LogLine({"launch": 1} if command["launch"] else {}, shape="command")
    for name, value in re.findall(FLAG, command.string):
        entry.settings |= _setting(name, value)
    return entry


def _bar(bar: re.Match[str]) -> LogLine:
    name = re.split(r"\d+%|[|━╸]", bar.string[: bar.start()])[0]
    if "B" in bar["unit"] or re.search(OTHER_BAR, name):
        return LogLine()
    done = int(bar["done"])
    counts_epochs = re.fullmatch(rf"(?i)\W*epochs?\W*(?:{done + 1}/{bar['length']}\W*)?", name)
    unit = re.sub(r"\bit\b", "epoch", bar["unit"]) if counts_epochs else bar["unit"]
    progress = *map(int, re.findall(r"\d{1,9}", name)[:1]), done
    speeds = [Speed("", bar["value"], unit)]
    shape = "epoch" if re.search(r"(?i)epoch\W*\d", name) else "train" if re.search("(?i)step|train|iter", name) else ""
    return LogLine({}, speeds, shape, progress, int(bar["length"] or 0), is_bar=True)


def _fields(text: str) -> LogLine | None:
    """A line that counts no steps must mark its labels with a colon or an equals sign, and begin with one."""
    is_counted = re.match(COUNTED, text)
    entry = LogLine(is_sure=not is_counted or "loss" in text.lower())
    noun = ""
    for epoch, *counts in re.findall(COUNTER, text):
        done, length = (count.replace(",", "") for count in counts)
        entry.progress += (int(done),)
        if epoch:
            noun = noun or "epoch"
        else:
            noun = "step"
            entry.length = int(length or 0)
    for field in FIELD.finditer(text):
        setting = _setting(field["name"] or "", field["setting"] or field["number"] or "")
        is_marked = field["sure"] or setting or (field["mark"] and (entry.shape or " " not in field["name"]))
        if field["stray"] or not (is_counted or is_marked):
            return None
        entry.settings |= setting
        entry.shape += field["name"] or field["label"] or ""
        entry.is_sure |= bool(field["sure"])
        if field["label"] or field["unit"]:
            label = f"{field['label']} for {noun}" if field["time"] else field["label"]
            entry.speeds.append(Speed(label, field["value"], field["unit"] or ""))
    if entry.progress:  # a bare batch there is a counter, or varies
        entry.settings.pop("batch", None)
    entry.noun = "sample" if re.match(COUNTS_SAMPLES, text) else noun
    data = re.search(DATA_TIME, text)
    entry.data = data and Speed("time for step", data["value"], data["unit"] or data["named"] or "")
    return entry


def _clock(prefix: str, line: str) -> tuple[float, str] | None:
    stamp = re.search(STAMP, line)
    if stamp and stamp["unix"]:
        return float(stamp["unix"]), ""
    return time_of_day(prefix) or (stamp and time_of_day(stamp[0]))


def read(line: str) -> LogLine | None:
    text = re.sub(PREFIX, "", line.rstrip(), count=1)
    prefix = line.rstrip().removesuffix(text)
    for pattern, fields in IDIOMS.items():
        text = re.sub(pattern, fields, text)
    text = text[-LONGEST_LINE:]
    if SENTENCE.search(re.sub(NO_WORDS, "", text)):
        return None
    command = re.match(COMMAND, re.sub(LAUNCH_IN_WORDS, r"\1", line[:LONGEST_LINE].strip()))
    if command:
        return _command(command)
    bar = re.search(BAR, text)
    if bar:
        return _bar(bar)
    entry = _fields(text)
    if entry and (entry.speeds or entry.progress) and re.match(EVALUATION, line):
        return LogLine({} if entry.speeds else entry.settings, is_sure=entry.is_sure or bool(entry.speeds))
    if entry and entry.progress:
        entry.clock = _clock(prefix, line)
    return entry

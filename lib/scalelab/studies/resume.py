"""Measures studies one after another, keeping each finished experiment so that a stopped run can be resumed."""

import hashlib
import sys
from contextlib import suppress
from pathlib import Path

from scalelab.errors import BadInput, Lacking
from scalelab.results.arguments import refuse_unknown
from scalelab.results.format import Result, load_result, save_result
from scalelab.studies.session import Session, parameter_names
from scalelab.timing.pool import worker_pool

UNFINISHED = ".unfinished"


def open_sessions(studies: list[str], profile: str, given: dict[str, str], named: bool = True) -> list[Session]:
    """Check every study's parameters before any of them runs. A parameter goes to each study that has it.

    Unless they were `named`, studies that lack an optional package are left out.
    """
    names = {study: parameter_names(study) for study in studies}
    refuse_unknown(given, sorted({name for each in names.values() for name in each}), " or ".join(studies))
    sessions = []
    for study in studies:
        try:
            sessions.append(Session(study, profile, {k: v for k, v in given.items() if k in names[study]}))
        except Lacking as reason:
            if named:
                raise
            print(f"Left out: {reason}", file=sys.stderr)
    return sessions


def _checkpoint(session: Session, out: Path) -> Path:
    """Named after all that must be the same for earlier experiments to count: version, parameters and machine."""
    identity = session.result.scalelab + session.parameters.model_dump_json() + session.machine.model_dump_json()
    return out / UNFINISHED / f"{session.result.study}.{hashlib.sha256(identity.encode()).hexdigest()[:12]}.json"


def measure_study(session: Session, out: Path) -> Result:
    checkpoint = _checkpoint(session, out)
    checkpoint.parent.mkdir(exist_ok=True)
    with suppress(BadInput):  # no checkpoint, or a damaged one
        session.result = kept = load_result(checkpoint)
        print(
            f"{kept.study}: resuming the run of {kept.measured_at}, with {len(kept.experiments)} of "
            f"{len(session.experiments)} experiments done. --fresh starts anew.",
            file=sys.stderr,
        )
    with worker_pool() as pool:
        try:
            for name in session.experiments:
                session.need(name)
                save_result(session.result, checkpoint)
        finally:
            pool.close_sites()
    return session.result


def forget_unfinished(studies: list[str], out: Path) -> None:
    for study in studies:
        for checkpoint in (out / UNFINISHED).glob(f"{study}.*.json"):
            checkpoint.unlink()
    with suppress(OSError):  # other studies still have theirs
        (out / UNFINISHED).rmdir()

"""Landlock: where the kernel has it, a second check of writes and signals, which no race and no new call gets past."""

import os
from pathlib import Path

import py_landlock as landlock
from py_landlock import AccessFs
from py_landlock.abi import get_supported_fs, get_supported_scope
from py_landlock.prctl import set_no_new_privs

ON_FILES = AccessFs.WRITE_FILE | AccessFs.TRUNCATE
NO_WRITES = AccessFs.EXECUTE | AccessFs.READ_FILE | AccessFs.READ_DIR | AccessFs.IOCTL_DEV


def version() -> int:
    """0 where there is no Landlock."""
    try:
        return int(landlock.get_abi_version())
    except landlock.LandlockError:
        return 0


def restrict_thread(writable: list[str]) -> None:
    abi = landlock.get_abi_version()
    writes = get_supported_fs(abi) & ~NO_WRITES
    signals = get_supported_scope(abi) & landlock.Scope.SIGNAL
    rules = landlock.create_ruleset(landlock.RulesetAttr(writes, 0, signals))
    try:
        for path in filter(os.path.exists, writable):
            rights = writes if Path(path).is_dir() else writes & ON_FILES
            opened = os.open(path, os.O_PATH)
            try:
                landlock.add_rule(rules, landlock.PathBeneathAttr(rights, opened))
            finally:
                os.close(opened)
        set_no_new_privs()
        landlock.restrict_self(rules, None)
    finally:
        os.close(rules)

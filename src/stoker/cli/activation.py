"""What each of the script's interpreters does once it has imported torch."""

from __future__ import annotations

from typing import Any

import stoker


def activate(settings: dict[str, Any]) -> None:
    verify = settings.get("verify")
    if not (verify and verify["is_baseline"]):
        _install(settings)
    if verify:
        from stoker.cli.verify.recorder import Recorder

        Recorder(**verify)


def _install(settings: dict[str, Any]) -> None:
    try:
        stoker.install(**settings["defaults"])
    except (TypeError, ValueError) as error:
        raise SystemExit(f"stoker: {error}") from None
    if settings.get("summary"):
        from stoker.cli.summary import Summary

        Summary(settings["summary"])
    if settings["doctor"] is not None:
        from stoker.doctor.agent import observer
        from stoker.doctor.folder import Folder

        observer.attach(Folder(**settings["doctor"]))

"""The ATLAS tracking study: from hits to tracks through a graph network, in firmware."""

from gatefit.studies.common.study import Study
from gatefit.studies.tracks import data, evaluation, firmware, scans, training
from gatefit.studies.tracks.events import Event
from gatefit.studies.tracks.reading import read_event
from gatefit.studies.tracks.report import write_report as _report
from gatefit.studies.tracks.settings import FULL, Settings

__all__ = [
    "STUDY",
    "Event",
    "Settings",
    "build",
    "evaluate",
    "read_event",
    "run",
    "scan",
    "simulate",
    "train",
]

STUDY = Study(
    "tracks",
    "Tracking with a graph network",
    Settings(),
    {
        "simulate": data.prepare_events,
        "train": training.train_networks,
        "evaluate": evaluation.evaluate_tracking,
        "build": firmware.build_tracker_firmware,
        "scan": scans.run_scan,
    },
    _report,
    FULL,
)
run = STUDY.run
simulate, train, evaluate, build, scan = map(STUDY.step, STUDY.steps)

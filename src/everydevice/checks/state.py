"""`state`: a module's copies and conversions carry everything that its results depend on."""

from everydevice.checks.trial import Trial


def state(trial: Trial) -> None:
    assert trial.subject.round_trips is not None
    trial.plain  # noqa: B018
    for trip in trial.subject.round_trips(trial.sample):
        if not trial.skips(trip.kind):
            with trial.variant(trip.kind, trip.description):
                due = trial.bench.snapshot(trial.call(invoke=trip.original))
                trial.agree(trial.call(invoke=trip.copy), due, "the original")

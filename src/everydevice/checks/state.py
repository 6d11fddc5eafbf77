"""`state`: a module's copies and conversions carry everything that its results depend on."""

from everydevice.checks.bench import SubjectRaised
from everydevice.checks.comparisons import agree
from everydevice.checks.judging import shape_differences
from everydevice.checks.subject import RoundTrip
from everydevice.checks.trial import Trial


def state(trial: Trial) -> None:
    assert trial.subject.round_trips is not None
    trial.plain  # noqa: B018
    for trip in trial.subject.round_trips(trial.sample):
        if not trial.skips(trip.kind):
            with trial.variant(trip.kind, trip.description):
                _compare(trial, trip)


def _compare(trial: Trial, trip: RoundTrip) -> None:
    try:
        due = trial.bench.snapshot(trial.call(invoke=trip.original))
    except SubjectRaised as error:
        reason = str(error.__cause__).partition("\n")[0]
        trial.note(f"{trip.kind} was not tried: {reason:.100}")
        return
    values = trial.call(invoke=trip.copy)
    if trip.values:
        agree(trial, values, due, "the original")
    else:
        trial.report_all(shape_differences(values, due, "the original", dtypes=True))

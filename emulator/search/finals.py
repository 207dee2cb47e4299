"""Which offers are simulated."""

from collections.abc import Callable
from dataclasses import replace

from emulator.search.goal import Goal
from emulator.search.screening import Offer
from emulator.search.trials import Finalist, Trial, scan, tune
from emulator.workers import Workers

HEAT = 4
"""Offers that are simulated at once. It is fixed, so that the result is the same on any machine."""
MOST_HEATS = 5
EFFORT = 30_000
"""Requests simulated, after which no more heats start once a plan meets the limits."""
BENEFIT_OF_DOUBT = 1.08


def run_finals(
    pool: Workers, goal: Goal, offers: list[Offer], finalist: Callable[[Offer], Finalist]
) -> tuple[list[Trial], dict[Offer, str | None]]:
    """Simulate the leaders, and then whatever could still beat the best.

    Returns the trials, best first, and each offer that was taken up, with the reason if it failed.
    """
    trials: list[Trial] = []
    taken: dict[Offer, str | None] = {}
    realised: dict[tuple[str, bool, bool], float] = {}
    for _ in range(MOST_HEATS):

        def hoped(offer: Offer) -> Offer:
            """Its estimate, times the most that simulation has borne out for its kind."""
            share = realised.get(_kind(offer), 1.0) * BENEFIT_OF_DOUBT
            return replace(offer, requests_per_second=offer.requests_per_second * share)

        waiting = sorted((o for o in offers if o not in taken), key=lambda o: hoped(o).rank(goal))
        if len(trials) >= 3:
            best = trials[0].offer
            spent = sum(trial.effort for trial in trials) > EFFORT and best.strain <= 1
            waiting = (
                []
                if spent
                else [o for o in waiting if hoped(o).rank(goal)[:2] < best.rank(goal)[:2]]
            )
        heat = _varied(waiting)
        if not heat:
            break
        leader = trials[0].offer if trials else None
        outcomes = _run_heat(pool, goal, list(map(finalist, heat)), leader)
        for offer, outcome in zip(heat, outcomes, strict=True):
            taken[offer] = outcome if isinstance(outcome, str) else None
            if isinstance(outcome, Trial):
                trials.append(outcome)
                share = outcome.offer.requests_per_second / offer.requests_per_second
                realised[_kind(offer)] = max(
                    realised.get(_kind(offer), 0), share / max(outcome.offer.strain, 1)
                )
        trials.sort(key=lambda trial: trial.offer.rank(goal))
    return trials, taken


def _run_heat(
    pool: Workers, goal: Goal, heat: list[Finalist], leader: Offer | None
) -> list[Trial | str]:
    """Tune them all, and then scan those that are in the running."""
    seconds = [0.3 + 6e-4 * each.offer.concurrency for each in heat]
    outcomes = pool.map("Simulating the leaders", tune, heat, seconds)
    tuned = {at: outcome for at, outcome in enumerate(outcomes) if isinstance(outcome, Trial)}
    if goal.load_is_given or not tuned:
        return outcomes
    rivals = filter(None, [leader, *(trial.offer for trial in tuned.values())])
    best = min(rivals, key=lambda offer: offer.rank(goal))
    jobs = {at: (heat[at], trial) for at, trial in tuned.items() if trial.could_beat(goal, best)}
    scanned = pool.map("Trying nearby loads", scan, list(jobs.values()), [0.2] * len(jobs))
    for at, trial in zip(jobs, scanned, strict=True):
        outcomes[at] = trial
    return outcomes


def _kind(offer: Offer) -> tuple[str, bool, bool]:
    """Offers whose estimates err alike."""
    return offer.chip, offer.prefill is not None, offer.plan.pp > 1


def _varied(waiting: list[Offer]) -> list[Offer]:
    """The first few, with a place for each chip's best in one pool and in two."""
    firsts = {(o.chip, o.prefill is None): o for o in reversed(waiting)}
    chosen = [offer for offer in waiting if offer in firsts.values()]
    return list(dict.fromkeys(chosen + waiting[:HEAT]))[: max(HEAT, len(chosen))]

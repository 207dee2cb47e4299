"""Small records of a search and of a validation."""

import numpy as np

from reports.accuracy import Errors, Prediction, Slice, ValidationResult
from reports.search import Candidate, Estimate, Impossible, PlanResult


def search_of(best, text="", meets_limits=True):
    """`text` goes wherever a user's words can."""

    def point(tp, user, gpu):
        return {
            "chip": f"gh200{text}" if tp == 2 else "gh200",
            "plan": best.plan.model_copy(update={"tp": tp}),
            "concurrency": 2048 // user if tp > 1 else None,
            "cpu_offload_gb": 12.5 * (tp == 4),
            "ttft_ms": 700 / tp,
            "tpot_ms": 1000 / user,
            "tokens_per_s_per_user": user,
            "tokens_per_s_per_gpu": gpu,
            "meets_limits": meets_limits and user > 30,
            "verdict": f"{1 - gpu / 1001:.0%} fewer tokens a GPU than the best{text}",
        }

    candidates = [
        Candidate(
            **point(*place),
            metrics=best.metrics,
            tokens_per_joule=place[2] / 700,
            cost_per_million_tokens=830 / place[2],
            command=f"superchip simulate model{text} --tp {place[0]}",
            launch={"vllm": f"vllm serve model{text} --tensor-parallel-size {place[0]}"},
        )
        for place in ((1, 35, 1001), (2, 41, 930), (4, 27, 880))
    ]
    return PlanResult(
        inputs=best.inputs,
        answer=f"The best plan is tp 1{text}.",
        meets_limits=meets_limits,
        layouts=40,
        candidates=candidates,
        estimates=[Estimate(**point(n + 5, 25 + 7 * n % 60, 777 - 33 * n)) for n in range(20)],
        pareto=[Estimate(**point(2, user, 35_000 / user)) for user in (24, 34, 48, 70, 110)],
        impossible=[
            Impossible(chip="gh200", layout=f"pp {n}", reason=f"full{text}") for n in (2, 3)
        ],
        best=best,
    )


def validation_of(text=""):
    rng = np.random.default_rng(0)
    scales = {"ttft_ms": 300, "tpot_ms": 20, "output_throughput": 2000}
    predictions = []
    for number in range(60):
        measured = {name: scale * rng.lognormal() for name, scale in scales.items()}
        predicted = {name: value * rng.lognormal(0, 0.15) for name, value in measured.items()}
        predictions.append(
            Prediction(
                id=f"row{number}{text}",
                chip=("h200-sxm", f"gb200-nvl72{text}")[number % 2],
                model="a/model",
                engine="vllm",
                measured=measured,
                predicted=predicted if number > 2 else {},
                note=None if number > 2 else f"It does not fit{text}.",
            )
        )
    errors = dict.fromkeys(scales, Errors(rows=57, median=0.104, mean=0.123, p90=0.256))
    slices = [
        Slice(by="all", name="all", errors=errors),
        Slice(by="chip", name=f"gb200-nvl72{text}", errors={"tpot_ms": errors["tpot_ms"]}),
    ]
    return ValidationResult(inputs={}, coverage=0.95, slices=slices, predictions=predictions)

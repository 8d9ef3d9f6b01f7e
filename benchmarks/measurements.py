"""The items of the GPU report, most important first. A rehearsal runs each at a tiny size, and records no time."""

import contextlib
import functools
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode

import torch_layered_mm as lmm
from benchmarks import decoder, peers
from benchmarks.cases import DUELS, GROUPS, HEADLINES
from benchmarks.compiling import for_each_kernel, plan_of
from torch_layered_mm.call.call import Call
from torch_layered_mm.gpu.lower.launch import Launch
from torch_layered_mm.gpu.runtime import compiling, devices
from torch_layered_mm.gpu.target.device import Device, named_device
from torch_layered_mm.gpu.tuning.timer import median_seconds
from torch_layered_mm.tuning import timer, tuner
from torch_layered_mm.tuning.cases import Case, expected, is_right, make_call

Result = dict[str, Any]

TUNED = [Case(m, n, k, scheme=scheme) for n, k in ((4096, 4096), (28672, 4096), (4096, 14336)) for m, scheme in (
    (1, "int4-g128"), (16, "int4-g128"), (64, "int4-g128"), (256, "int4-g128"), (1, None), (16, None), (4096, None),
)]  # fmt: skip
PEER_TOLERANCE = 2**-5  # of the largest value: peers round more often than we do


def _compile(launch: Launch, device: Device) -> None:
    with contextlib.suppress(Exception):  # the case's own item meets the error again, and records it
        compiling.compile_launch(launch, device)


def _bytes_read(call: Call) -> int:
    """Only the experts that are hit count."""
    share = 1 if call.ids is None else len(call.ids.unique()) / len(call.rhs.data)
    return round(sum(tensor.nbytes * (share if name.startswith("rhs") else 1) for name, tensor in call.given().items()))


@dataclass
class Bench:
    rehearsal: bool

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.rehearsal else torch.device("cuda", torch.cuda.current_device())

    def items(self) -> dict[str, Callable[[], Result]]:
        usable = {name: peer for name, peer in peers.installed().items() if peer.rehearses_on or not self.rehearsal}

        def comparisons(slow: bool, groups: dict[str, list[Case]] = GROUPS) -> dict[str, Callable[[], Result]]:
            chosen: dict[str, Callable[[], Result]] = {}
            for group, case in ((group, case) for group, cases in groups.items() for case in cases):
                names = [name for name, peer in usable.items() if peers.takes(name, case) and peer.is_slow == slow]
                if names or not slow:
                    title = f"{group}: {self.sized(case)}" + " (peers that tune)" * slow
                    chosen.setdefault(title, functools.partial(self.compare, group, self.sized(case), names))
            return chosen

        # Only these files, since others import packages that a bare machine lacks.
        tests = sorted((Path(__file__).parent.parent / "tests").rglob("test_*.py"))
        card_tests = [str(path) for path in tests if "mark.gpu" in path.read_text(encoding="utf-8")]
        return {
            "ceilings": self.ceilings,
            **comparisons(slow=False, groups=HEADLINES),
            **{f"duel: {name}": functools.partial(self.duel, *duel) for name, duel in DUELS.items()},
            "compile": self.compile,
            "tests: kernels": functools.partial(self.tests, "-m", "not full", "tests/gpu/kernels"),
            **comparisons(slow=False),
            "tests: card": functools.partial(self.tests, "-m", "gpu", *card_tests),
            **{f"decoder: {tokens}": functools.partial(self.decode, tokens) for tokens in (1, 16)},
            **{f"tuning: {case}": functools.partial(self.tune, case) for case in map(self.sized, TUNED)},
            **comparisons(slow=True),
        }

    def sized(self, case: Case) -> Case:
        if not self.rehearsal:
            return case
        return replace(
            case, m=min(case.m, 32), n=min(case.n, 128), k=min(case.k, 512), batch=min(case.batch, max(case.top_k, 2))
        )

    def seconds(self, function: Callable[..., Any], copies: Sequence[Sequence[Any]]) -> float | None:
        if self.rehearsal:
            function(*copies[0])
            return None
        return median_seconds(function, copies)

    def compile(self) -> Result:
        device = named_device("h100") if self.rehearsal else devices.launcher_for(self.device, "auto").device
        cases = GROUPS["int4 decode"][:1] if self.rehearsal else [case for group in GROUPS.values() for case in group]
        return {"kernels": len(for_each_kernel(_compile, (plan_of(case, device) for case in cases)))}

    def ceilings(self) -> Result:
        """A large copy, counting the bytes read and written, and cuBLAS on a large square."""
        count, side = (1024, 32) if self.rehearsal else (2**28, 8192)
        source = torch.randn(count, device=self.device)
        copy = self.seconds(torch.Tensor.copy_, [(torch.empty_like(source), source)])
        squares = [torch.randn(side, side, device=self.device).bfloat16() for _ in range(2)]
        product = self.seconds(torch.mm, [(squares[0], squares[1].T)])
        return {
            "bytes_a_second": copy and 2 * source.nbytes / copy,
            "flops_a_second": product and 2 * side**3 / product,
        }

    def tests(self, *selection: str) -> Result:
        """Deals the tests to a process for each core, since most of their time goes into compiling."""
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *selection]
        command += ["--collect-only"] * self.rehearsal
        count = min(len(os.sched_getaffinity(0)), 12)

        def run(shard: int) -> subprocess.CompletedProcess[str]:
            environment = os.environ | {"LAYERED_MM_TEST_SHARD": f"{shard}/{count}", "OMP_NUM_THREADS": "1"}
            return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment)

        with ThreadPoolExecutor(count) as pool:
            shards = list(pool.map(run, range(count)))
        failures = [shard.stdout[-4000:] for shard in shards if shard.returncode]
        summaries = [shard.stdout.strip().rpartition("\n")[2].partition(" in ")[0] for shard in shards]
        return {"summaries": summaries} | ({"error": "\n".join(failures)} if failures else {})

    def compare(self, group: str, case: Case, names: list[str]) -> Result:
        exact = make_call(case, self.device, exact=True)
        want = expected(exact)
        if not is_right(exact.run(), want, case.activation):
            raise AssertionError("our result is wrong")
        call = make_call(case, self.device)
        copies = timer.rotated(call.tensors, _bytes_read(call))
        operator = torch.ops.layered.gather_mm if case.top_k else torch.ops.layered.mm
        result: Result = {
            "group": group, "case": str(case), "m": case.m, "n": case.n, "k": case.k, "flops": case.flops,
            "bytes": _bytes_read(call) + want.nbytes,
            "strategy": lmm.explain(**call.given(), **call.keywords).strategy,
            "seconds": {"ours": self.seconds(functools.partial(operator, **call.keywords), copies)},
            "peer_errors": {},
        }  # fmt: skip
        for name in names:
            try:
                result["seconds"][name] = self.peer(peers.PEERS[name], case, exact, want, copies)
            except Exception as error:  # a peer that can't take a case doesn't cost us the others
                result["peer_errors"][name] = f"{type(error).__name__}: {error}"[:500]
        return result

    def peer(
        self, peer: peers.Peer, case: Case, exact: Call, want: Tensor, copies: Sequence[Sequence[Any]]
    ) -> float | None:
        if self.rehearsal and peer.rehearses_on != "cpu":
            with FakeTensorMode():
                if peer.prepare(make_call(case, "cpu"))().shape != want.shape:
                    raise AssertionError("its result has the wrong shape")
            return None
        if exact.ids is not None:
            want = want.flatten(0, 1)[exact.ids.flatten().argsort(stable=True)]
        error = (peer.prepare(exact)().float() - want.float()).abs().max()
        if not error <= PEER_TOLERANCE * want.float().abs().max():
            raise AssertionError(f"its result is off by {float(error)}")
        calls = (exact.with_arguments(**dict(zip(exact.names, arguments, strict=True))) for arguments in copies)
        return self.seconds(lambda run: run(), [(peer.prepare(call),) for call in calls])

    def duel(self, case: Case, *strategies: str) -> Result:
        """Each strategy is checked and timed. One that this card can't have gives its reason."""
        case = self.sized(case)
        exact, copies = make_call(case, self.device, exact=True), timer.rotated(make_call(case, self.device).tensors)
        times: Result = {}
        for strategy in strategies:
            call = exact._replace(strategy=strategy)
            try:
                if not is_right(call.run(), expected(exact), case.activation):
                    raise AssertionError(f"{strategy} gives wrong results")
                times[strategy] = self.seconds(functools.partial(torch.ops.layered.mm, **call.keywords), copies)
            except lmm.LayeredError as refusal:
                times[strategy] = str(refusal)
        return {"duel": str(case), "times": times}

    def decode(self, tokens: int) -> Result:
        shape, rates = decoder.TINY if self.rehearsal else decoder.Shape(), {}
        for variant in decoder.VARIANTS:
            model, x = decoder.build(variant, shape, tokens, self.device)
            if not model(x).isfinite().all():
                raise AssertionError(f"{variant} gives logits that are not finite")
            step = self.seconds(model, [(x,)])
            rates[variant] = step and tokens / step
            del model
        return {"sequences": tokens, "tokens_a_second": rates}

    def tune(self, case: Case) -> Result:
        """It stores nothing, so the other items keep measuring the untuned plans."""
        budget = 0.2 if self.rehearsal else 20
        tuned, _ = tuner.tune_case(case, budget, self.device, lambda *arguments: self.seconds(*arguments) or 1.0)
        return tuned._asdict() | ({"seconds": None, "untuned_seconds": None} if self.rehearsal else {})

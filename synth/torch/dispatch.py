"""Decides an intercepted call, and serves it. Whatever goes wrong before a plan runs, torch serves."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]

from synth.errors import InputError, SynthError
from synth.kinds import Kind
from synth.targets.serving import VARIABLE, Serving
from synth.torch.agreement import AbsenceError
from synth.torch.call import Call
from synth.torch.peers import is_capturing
from synth.torch.reduction import Reduction
from synth.torch.session import Declined, Group, Memo, Prepared, Session, session_of
from synth.torch.signature import Signature

if TYPE_CHECKING:
    from synth.torch.contest import Decision
    from synth.torch.uneven import Exchanger

PATIENCE_S = 60.0
"""How long ranks wait for each other at a new kind of call, and at most a quarter of the group's timeout."""

_MOST_ABSENCES = 3  # in a row, after which a group confers no more
_MOST_DECISIONS = 256  # of one group: each takes planning
_MOST_DOUBLINGS = 9  # of the number of uneven calls that go to torch unseen
_BACKENDS = ("gloo", "nccl")
_OPERATORS = {op.value: op for op in dist.ReduceOp.RedOpType.__members__.values() if op.name != "PREMUL_SUM"}


def dispatch(process_group: dist.ProcessGroup, group: Group, call: Call, key: object) -> Any:
    """The boxed work, or None if torch is to serve. `key` notes it where that holds for later calls too."""
    if not (tensors := call.inputs or call.outputs):
        return None
    try:
        session = session_of(process_group, tensors[0].device)
    except (SynthError, KeyError, ValueError, RuntimeError):  # a group that torch.distributed does not list
        return None
    dispatcher = session.memo.get(_Dispatcher) or session.memo.keep(_Dispatcher, _Dispatcher(session))
    return dispatcher.dispatch(call, key)


@dataclass(eq=False)
class _Dispatcher:
    """All that it remembers follows from the group's calls, so it is the same on every rank."""

    session: Session
    decisions: dict[Signature, Decision] = field(default_factory=dict)  # with the class in place of the size
    served: Memo[tuple[Prepared, Reduction | None] | None] = field(default_factory=Memo)  # None: seen once
    absences: int = 0
    exchanger: Exchanger | None = None
    vain_looks: Counter[object] = field(default_factory=Counter)  # in a row, at uneven calls, by key

    def dispatch(self, call: Call, key: object) -> Any:
        session, peers = self.session, self.session.peers
        if not (call.inputs or call.kind is Kind.SCATTER):
            return None
        signature, reduction = call.signature(peers.ranks), None
        if session.group.is_coalescing or (
            call.kind is not Kind.ALLTOALLV and not call.fits(signature, peers.rank, peers.ranks)
        ):
            prepared = session.prepared(signature)
        elif call.kind is Kind.ALLTOALLV:
            prepared = self._uneven(call, signature, key)
        else:
            prepared, reduction = self._even(signature, None if call.op is None else call.op.op(), key)
        session.count(prepared)
        if (runner := prepared.runner) is None:
            return None
        scratch = session.worker.scratch_for(runner)
        if call.is_simple and peers.device.type == "cpu":
            session.group.repeats.keep(key, self._repeat(call, signature))

        def job() -> None:
            output, input = call.joined(peers.ranks)
            runner(output, input, reduction, scratch)
            if call.kind is not Kind.REDUCE or peers.rank == call.root:
                call.share_out(output, peers.ranks)

        pending = session.worker.submit(job, call.outputs, call.inputs, call.async_op)
        return _create_work_from_future(pending.get_future()).boxed() if pending else _finished()

    def _repeat(self, first: Call, signature: Signature) -> Callable[[Call], Any]:
        """Serves later calls of the same key as `dispatch` would, if they match the first, but sooner."""
        session, worker, finished = self.session, self.session.worker, _finished()
        op, like = None if first.op is None else first.op.op(), _forms(first)

        def repeat(call: Call) -> Any:
            known = self.served.get((signature, op))
            if not (known and call.is_simple and _forms(call) == like) or session.group.is_coalescing:
                return None
            prepared, reduction = known
            if prepared.runner is None or (op is not None and call.op.op() != op):
                return None
            session.count(prepared)
            worker.join()
            prepared.runner(call.outputs[0], call.inputs[0], reduction, worker.scratch_for(prepared.runner))
            return finished

        return repeat

    def _even(self, signature: Signature, op: int | None, key: object) -> tuple[Prepared, Reduction | None]:
        session = self.session
        if known := self.served.get((signature, op)):
            return known
        decision, is_new = self._decision(signature)
        if decision is None or decision.engine is None:
            prepared = session.prepared(signature)
            if decision is None or decision.is_final:
                session.group.declined.keep(key, Declined(session.announce(signature, prepared)))
            return prepared, None
        if not (is_new or _serving().force or (signature, op) in self.served) and decision.must_recur:
            self.served.keep((signature, op), None)
            return session.prepared(signature), None
        try:
            reduction = (
                None if op is None else Reduction.of(_OPERATORS.get(op), signature.dtype, session.peers.ranks)
            )
        except InputError:
            prepared, reduction = session.prepared(signature), None
        else:
            try:
                prepared = decision.prepare(session, signature, reduction)
            except SynthError as error:  # as when a build fails, which every rank learns
                prepared = session.prepared(signature)
                session.warn(f"torch serves {signature.describe(session.peers.ranks)}. {error}")
        self.served.keep((signature, op), (session.announce(signature, prepared), reduction))
        return prepared, reduction

    def _decision(self, signature: Signature) -> tuple[Decision | None, bool]:
        """None if torch serves for good. Also tells whether it was made just now."""
        if not (signature.size_bytes and self._may_serve(signature.kind)):
            return None, False
        from synth.torch.contest import Contest, Decision
        from synth.torch.nomination import Nominator
        from synth.torch.settings import current, resolve
        from synth.tuning.choices import size_class

        session, peers = self.session, self.session.peers
        class_of_call = signature._replace(size_bytes=size_class(signature.size_bytes))
        if known := self.decisions.get(class_of_call):
            return known, False
        if self.absences >= _MOST_ABSENCES or len(self.decisions) >= _MOST_DECISIONS:
            return None, False
        if is_capturing(peers.device):
            return Decision(is_final=False), False
        try:
            with peers.conference.agreeing(self._patience_s) as claim:
                settings = resolve(*current())
                claim.text = f"{signature.describe(peers.ranks)}, {signature[1:]} ({settings.summary})"
            if signature.kind.reduces and not (settings.force or Reduction.has_native(signature.dtype)):
                return None, False
            nominate = partial(Nominator.nominate, given=None, force=settings.force)
            contest = Contest(session, signature, settings, nominate, self._patience_s)
        except Exception as error:
            decision = Decision(is_final=not self._may_retry(error))
        else:
            decision, self.absences = contest.decide(), 0
        if decision.is_final:
            self.decisions[class_of_call] = decision
        return decision, True

    def _uneven(self, call: Call, signature: Signature, key: object) -> Prepared:
        """To see the traffic costs a gather. So after each look in vain, twice as many calls go unseen."""
        session = self.session
        if (declined := session.group.declined.get(key)) and declined.left:
            declined.left -= 1
            return session.prepared(signature)
        if is_capturing(session.peers.device):
            return session.prepared(signature)
        prepared = self._looked_at(call, signature) if self._may_serve(Kind.ALLTOALL) else None
        self.vain_looks[key] = 0 if prepared and prepared.runner else self.vain_looks[key] + 1
        if self.vain_looks[key]:
            unseen = 2 ** min(self.vain_looks[key] - 1, _MOST_DOUBLINGS) - 1 if prepared else -1
            prepared = prepared or session.prepared(signature)
            session.group.declined.keep(key, Declined(None if _serving().record else prepared, unseen))
        assert prepared is not None
        return prepared

    def _looked_at(self, call: Call, signature: Signature) -> Prepared | None:
        """None if torch serves all of the group's uneven calls."""
        session, peers = self.session, self.session.peers
        from synth.torch.uneven import Exchanger, require_arrivals, split_bytes

        if self.exchanger is None and self.absences < _MOST_ABSENCES:
            try:
                self.exchanger, self.absences = Exchanger.of(session, self._patience_s), 0
            except Exception as error:
                if self._may_retry(error):
                    return session.prepared(signature)
        if self.exchanger is None or self.exchanger.lanes is None:
            return None

        def side(name: str, tensors: Any, at: int) -> list[int]:
            if not call.fits(signature, peers.rank, peers.ranks) or (
                not call.splits and len(tensors) != peers.ranks
            ):
                raise InputError("The tensors of an all-to-all do not match. Check their types and number.")
            return (
                split_bytes(name, tensors[0], call.splits[at], peers.ranks)
                if call.splits
                else [t.nbytes for t in tensors]
            )

        traffic, _ = self.exchanger.gather(partial(side, "input", call.inputs, 1))
        return traffic.prepare(
            signature.dtype, lambda: require_arrivals(side("output", call.outputs, 0), traffic.splits[0])
        )

    def _may_serve(self, kind: Kind) -> bool:
        serving, peers = _serving(), self.session.peers
        is_wanted = bool(serving.targets) and (not serving.collectives or kind in serving.collectives)
        return is_wanted and peers.ranks > 1 and peers.backend_name in _BACKENDS

    def _may_retry(self, error: Exception) -> bool:
        """For an error that every rank has. The store's may be this rank's alone, and ends the job."""
        if isinstance(error, dist.DistError):
            raise error
        self.session.warn(f"torch serves calls of the ranks {self.session.peers.name}. {error}")
        self.absences += isinstance(error, AbsenceError)
        return isinstance(error, AbsenceError)

    @property
    def _patience_s(self) -> float:
        return min(PATIENCE_S, self.session.peers.timeout_s / 4)


def _forms(call: Call) -> object:
    output, input = call.outputs[0], call.inputs[0]
    return output.shape, output.dtype, input.shape, input.dtype


def _serving() -> Serving:
    return _decoded(os.environ.get(VARIABLE, ""))


@lru_cache(maxsize=1)
def _decoded(variable: str) -> Serving:
    """A damaged variable is for the ranks to confer on."""
    try:
        return Serving.decode(variable)
    except InputError:
        return Serving("")


@cache
def _finished() -> Any:
    """The work of a blocking call."""
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result([])
    return _create_work_from_future(future).boxed()

"""The health checks of an InferenceCluster's members, which also deliver their assignments.

Each member is checked by a task of its own, so a dead one delays no other.
"""

import asyncio
import json
import logging
import ssl
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from urllib.parse import quote

from shardwright.errors import ShardwrightError
from shardwright.protocol.control import (
    GATEWAY,
    Assignment,
    GatewayReport,
    MemberReport,
    WorkerReport,
    identity,
    is_gateway,
)
from shardwright.protocol.packed_profiles import packed, unpacked
from shardwright.runtime.tls import WORKER
from shardwright_operator.members.connection import MemberConnection, UnreachableError
from shardwright_operator.platform import Instance
from shardwright_operator.policy.observation import Contact, ProbeResult
from shardwright_operator.waiting import wait_for_event

log = logging.getLogger(__name__)
_HURRIED_SECONDS = 0.2
_CERTIFICATE_WAIT_SECONDS = 180  # for a kubelet to update a mounted Secret, which takes up to two of its minutes
_RECONCILED_FIELDS = {
    "profile_digest",
    "problem",
    "ready",
    "device",
    "model",
    "connected",
    "in_use",
    "draining",
    "assignment",
    "fetched",
    "fetch_problem",
    "closed",
    "draft",
    "draft_problem",
}


class _HealthChecker:
    """The task that checks one member, and what it last found."""

    def __init__(self, monitor: "Monitor", name: str, instance: Instance) -> None:
        self.instance = instance
        self.wake = asyncio.Event()
        self.checked_once = asyncio.Event()
        self.is_awaited = False  # whether the next decision must wait for a new check
        self.misses = 0
        self.is_broken = False  # the last check failed in the operator itself, so its result is stale
        self._monitor = monitor
        self._is_gateway = is_gateway(name)
        self._identity = identity(monitor.uid, GATEWAY if self._is_gateway else name)
        self._contact = Contact.ABSENT
        self._since = time.monotonic()  # when it began to answer, or stopped
        self._report: MemberReport | None = None
        self._delivered: tuple[str | None, str | None] = (None, None)  # our digest of an assignment, and the member's
        self._restarts_when_healthy = 0
        self._has_answered = False
        self._has_bad_certificate = False
        self.task = asyncio.create_task(self._run())

    def update(self, instance: Instance) -> None:
        """Take the platform's latest view of the member, and start over if its address has changed."""
        before = self.instance
        self.instance = instance
        if (before.address, before.operator_port) != (instance.address, instance.operator_port):
            self.task.cancel()
            self._record(Contact.ABSENT, None)
            self.task = asyncio.create_task(self._run())
        elif self._is_gateway and instance.routable and not before.routable:
            # The gateway that it replaces stops at once, and by its own last report it may not serve yet.
            self.checked_once.clear()
            self.is_awaited = True
            self.wake.set()

    def result(self) -> ProbeResult:
        instance = self.instance
        self._restarts_when_healthy = min(self._restarts_when_healthy, instance.restarts)  # a new pod counts from 0
        return ProbeResult(
            contact=self._contact,
            node=instance.node,
            misses=self.misses,
            seconds=time.monotonic() - self._since,
            report=self._report,
            crashes=instance.restarts - self._restarts_when_healthy,
            trouble=instance.trouble,
            routable=instance.routable,
            pid=instance.pid,
        )

    def awaits_certificate(self) -> bool:
        is_recent = time.monotonic() - self._since < _CERTIFICATE_WAIT_SECONDS
        return self._has_bad_certificate and not self._has_answered and is_recent

    async def _run(self) -> None:
        self._has_bad_certificate = False
        self.is_broken = False
        host = self.instance.address.host
        if not host:
            return
        role = GATEWAY if self._is_gateway else WORKER
        with closing(MemberConnection(host, self.instance.operator_port, role)) as connection:
            while True:
                began = time.monotonic()
                interval = self._monitor.interval
                self.wake.clear()
                try:
                    contact, report = await self._check(connection)
                    self._record(contact, report)
                    self.is_broken = False
                except Exception:
                    if not self.is_broken:
                        log.exception("the operator failed to check %s", self._identity)
                    self.is_broken = True
                self.checked_once.set()
                if self.misses or self.is_broken:  # however fast checks fail, they keep the pace that the spec sets
                    await asyncio.sleep(began + interval - time.monotonic())
                else:
                    await wait_for_event(self.wake, _HURRIED_SECONDS if self._monitor.fast_checks else interval)

    async def _check(self, connection: MemberConnection, is_retry: bool = False) -> tuple[Contact, MemberReport | None]:
        """Call the member, and classify the outcome. One that is merely silent keeps its last report."""
        try:
            report = await self._fetch_report(connection, may_assign=not is_retry)
        except UnreachableError:
            return Contact.UNREACHABLE, self._report
        except TimeoutError:
            return Contact.MUTE, self._report
        except ConnectionRefusedError:
            return Contact.REFUSED, None
        except ssl.SSLCertVerificationError as error:
            if not self._has_bad_certificate:
                log.warning("the certificate at the address of %s is refused: %s", self._identity, error.verify_message)
            self._has_bad_certificate = True
            return Contact.REFUSED, None
        except (OSError, ValueError) as error:
            if isinstance(error, ValueError):
                log.warning("a check of %s failed: %s", self._identity, error)
            if is_retry:
                return Contact.REFUSED, None
            # A kept connection may have closed, and a member that refuses its assignment may still be healthy.
            return await self._check(connection, is_retry=True)
        if report.identity != self._identity:
            return Contact.REFUSED, None
        return Contact.ANSWERED, report

    async def _fetch_report(self, connection: MemberConnection, may_assign: bool) -> MemberReport:
        """Get the member's report, and in the same request send its assignment if it lacks the current one."""
        monitor = self._monitor
        assert monitor.tls is not None
        # A model's profile is most of a gateway's report, and would take most of the time that checks take. So the
        # gateway is told which profile is known here, and leaves that one out.
        last = self._report if isinstance(self._report, GatewayReport) else GatewayReport()
        query = f"known={quote(last.profile_digest or '')}&term={monitor.term}"
        # A member of another version knows other fields, and so has another digest for the same assignment.
        digest = monitor.digest
        wanted = self._delivered[1] if self._delivered[0] == digest else digest
        is_outdated = self._report is None or self._report.assignment != wanted
        if monitor.assignment and may_assign and is_outdated:
            path = f"/assignment?to={quote(self._identity)}&{query}"
            body = json.dumps(monitor.assignment.to_json()).encode()
            answer = await connection.call(monitor.tls, monitor.interval, "PUT", path, body)
            self._delivered = (digest, MemberReport.model_validate_json(answer).assignment)
        else:
            path = f"/report?{query}&wanted={quote(wanted or '')}"
            answer = await connection.call(monitor.tls, monitor.interval, "GET", path)
        if not self._is_gateway:
            return WorkerReport.model_validate_json(answer)
        report = GatewayReport.model_validate_json(answer)
        if last.profile and report.profile_digest == last.profile_digest:
            return report.model_copy(update={"profile": last.profile})
        if report.profile:
            # Each reconcile compares it with the one in status, which is quick if they are one object.
            return report.model_copy(update={"profile": unpacked(packed(report.profile))})
        return report

    def _record(self, contact: Contact, report: MemberReport | None) -> None:
        """Keep the outcome of a check, and ask for a reconcile if it could change a decision."""
        answered = contact is Contact.ANSWERED
        if answered != (self._contact is Contact.ANSWERED):
            self._since = time.monotonic()
        if contact in (Contact.MUTE, Contact.UNREACHABLE):
            self.misses += 1
        else:
            self.misses = 0
        has_changed = contact is not self._contact or _reconciled_part(report) != _reconciled_part(self._report)
        self._contact = contact
        self._report = report
        if answered:
            self._has_answered = True
            if not isinstance(report, WorkerReport) or report.ready:
                self._restarts_when_healthy = self.instance.restarts
        if self.misses or has_changed:
            self._monitor.on_change()


def _reconciled_part(report: MemberReport | None) -> object:
    """Return the fields of a report whose change calls for a reconcile at once."""
    if report is None:
        return None
    if isinstance(report, GatewayReport) and not report.connected:  # a request wakes a model that is asleep
        return report.model_dump(include=_RECONCILED_FIELDS | {"has_requests"})
    return report.model_dump(include=_RECONCILED_FIELDS)


class Monitor:
    """The health checkers of all members of one InferenceCluster. It calls `on_change` when a reconcile is due."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.on_change = on_change
        self.tls: ssl.SSLContext | None = None
        self.uid = ""
        self.term = time.time_ns()  # members prefer the assignment of the operator that took charge last
        self.assignment: Assignment | None = None
        self.digest: str | None = None
        self.fast_checks = True  # whether to check more often than the spec asks, as while a plan is being prepared
        self._checkers: dict[str, _HealthChecker] = {}

    @property
    def interval(self) -> float:
        return self.assignment.fault_tolerance.health_interval_seconds if self.assignment else 1

    async def track(self, uid: str, instances: Mapping[str, Instance]) -> dict[str, ProbeResult]:
        """Check exactly these members from now on, and return the latest result for each.

        It raises while a check fails for a reason of the operator's own, so that no decision rests on a stale result.
        """
        is_first_call = not self.uid
        self.uid = uid
        self._follow_gateways(instances)
        for name in self._checkers.keys() - instances.keys():
            self._checkers.pop(name).task.cancel()
        for name, instance in instances.items():
            if name in self._checkers:
                self._checkers[name].update(instance)
            else:
                self._checkers[name] = _HealthChecker(self, name, instance)
        for checker in self._checkers.values():
            # A new operator must not judge pods that it has not asked yet.
            if (is_first_call or checker.is_awaited) and checker.instance.address.host:
                await checker.checked_once.wait()
            checker.is_awaited = False
        if broken := [name for name, checker in self._checkers.items() if checker.is_broken]:
            raise ShardwrightError(f"the operator fails to check {', '.join(broken)}; its log has the cause")
        return {name: checker.result() for name, checker in self._checkers.items()}

    def _follow_gateways(self, instances: Mapping[str, Instance]) -> None:
        """Keep a gateway's checker when it takes charge or gives it up, or it would count as absent for a moment."""

        def place(instance: Instance) -> tuple[str | None, int]:
            return instance.address.host, instance.operator_port

        names = {place(each): name for name, each in instances.items() if is_gateway(name) and each.address.host}
        moved = {
            names[place(checker.instance)]: self._checkers.pop(name)
            for name, checker in list(self._checkers.items())
            if is_gateway(name) and names.get(place(checker.instance), name) != name
        }
        for name in moved.keys() & self._checkers.keys():
            self._checkers[name].task.cancel()
        self._checkers |= moved

    def without_certificates(self) -> list[str]:
        """List the members that show no certificate which the operator accepts, and may be serving all the same.

        That is so if the operator lost its keys or was away until they expired, up to when kubelets bring the new ones.
        """
        return [name for name, checker in self._checkers.items() if checker.awaits_certificate()]

    def assign(self, assignment: Assignment) -> None:
        """Send this assignment to every member at once, unless it is the current one."""
        if assignment != self.assignment:
            self.assignment = assignment
            self.digest = assignment.digest()
            for checker in self._checkers.values():
                checker.wake.set()

    def reset_misses(self) -> None:
        """Forget the misses so far, because they may have been the operator's own fault."""
        for checker in self._checkers.values():
            checker.misses = 0

    async def close(self) -> None:
        await self.track(self.uid, {})

"""Checking on each member, and giving it its assignment. Each has its own task, so a dead one delays no other."""

import asyncio
import json
import logging
import ssl
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from urllib.parse import quote

from shardwright.protocol.control import (
    GATEWAY,
    Assignment,
    GatewayReport,
    MemberReport,
    WorkerReport,
    identity,
    is_gateway,
)
from shardwright.runtime.tls import WORKER
from shardwright_operator.members.connection import MemberConnection, UnreachableError
from shardwright_operator.platform import Instance
from shardwright_operator.policy.observation import Contact, ProbeResult
from shardwright_operator.waiting import nap

log = logging.getLogger(__name__)
_HURRIED_SECONDS = 0.2
_LATE_SECONDS = 180  # for a kubelet to update a mounted Secret, which takes up to two of its minutes


class _Checker:
    def __init__(self, monitor: "Monitor", name: str, instance: Instance) -> None:
        self.instance = instance
        self.wake = asyncio.Event()
        self.checked = asyncio.Event()
        self.misses = 0
        self._monitor = monitor
        self._is_gateway = is_gateway(name)
        self._identity = identity(monitor.uid, GATEWAY if self._is_gateway else name)
        self._contact, self._since = Contact.ABSENT, time.monotonic()
        self._report: MemberReport | None = None
        self._restarts_when_well = 0
        self._has_answered = self._is_stranger = False
        self.task = asyncio.create_task(self._run())

    def update(self, instance: Instance) -> None:
        before, self.instance = self.instance, instance
        if (before.address, before.operator_port) != (instance.address, instance.operator_port):
            self.task.cancel()
            self._note(Contact.ABSENT, None)
            self.task = asyncio.create_task(self._run())

    def probe(self) -> ProbeResult:
        instance = self.instance
        self._restarts_when_well = min(self._restarts_when_well, instance.restarts)  # a new pod counts from 0
        return ProbeResult(
            contact=self._contact,
            node=instance.node,
            misses=self.misses,
            seconds=time.monotonic() - self._since,
            report=self._report,
            crashes=instance.restarts - self._restarts_when_well,
            trouble=instance.trouble,
            routable=instance.routable,
            pid=instance.pid,
        )

    def is_late(self) -> bool:
        return self._is_stranger and not self._has_answered and time.monotonic() - self._since < _LATE_SECONDS

    async def _run(self) -> None:
        self._is_stranger = False
        if not (host := self.instance.address.host):
            return
        with closing(
            MemberConnection(host, self.instance.operator_port, GATEWAY if self._is_gateway else WORKER)
        ) as line:
            while True:
                began, interval = time.monotonic(), self._monitor.interval
                self.wake.clear()
                self._note(*await self._check(line))
                self.checked.set()
                if self.misses:  # however fast they fail, misses are counted at the pace that the spec sets
                    await asyncio.sleep(began + interval - time.monotonic())
                    continue
                await nap(self.wake, _HURRIED_SECONDS if self._monitor.hurry else interval)

    async def _check(self, line: MemberConnection, tries: int = 2) -> tuple[Contact, MemberReport | None]:
        monitor, assignment = self._monitor, self._monitor.assignment
        assert monitor.tls is not None
        # A model's profile is most of a report, and would take most of the time that checks take.
        last = self._report if isinstance(self._report, GatewayReport) else GatewayReport()
        known = f"known={quote(last.profile_digest or '')}"
        request = "GET", f"/report?{known}", b""
        if assignment and tries > 1 and (self._report is None or self._report.assignment != monitor.digest):
            request = (
                "PUT",
                f"/assignment?to={quote(self._identity)}&{known}",
                json.dumps(assignment.to_json()).encode(),
            )
        try:
            answer = await line.call(monitor.tls, monitor.interval, *request)
            report = (GatewayReport if self._is_gateway else WorkerReport).model_validate_json(answer)
            if isinstance(report, GatewayReport) and last.profile and report.profile_digest == last.profile_digest:
                report = report.model_copy(update={"profile": last.profile})
            return (Contact.ANSWERED, report) if report.identity == self._identity else (Contact.REFUSED, None)
        except UnreachableError:
            return Contact.UNREACHABLE, self._report
        except TimeoutError:
            return Contact.MUTE, self._report
        except ConnectionRefusedError:
            return Contact.REFUSED, None
        except ssl.SSLCertVerificationError as error:
            if not self._is_stranger:
                log.warning("the certificate at the address of %s is refused: %s", self._identity, error.verify_message)
            self._is_stranger = True
            return Contact.REFUSED, None
        except (OSError, ValueError) as error:
            if isinstance(error, ValueError):
                log.warning("a check of %s failed: %s", self._identity, error)
            if tries > 1:  # a kept connection may have closed, and one that refuses its assignment may be well
                return await self._check(line, tries - 1)
            return Contact.REFUSED, None

    def _note(self, contact: Contact, report: MemberReport | None) -> None:
        if (contact is Contact.ANSWERED) != (self._contact is Contact.ANSWERED):
            self._since = time.monotonic()
        self.misses = self.misses + 1 if contact in (Contact.MUTE, Contact.UNREACHABLE) else 0
        is_news = self.misses or contact is not self._contact or _gist(report) != _gist(self._report)
        self._contact, self._report = contact, report
        self._has_answered |= contact is Contact.ANSWERED
        if contact is Contact.ANSWERED and (not isinstance(report, WorkerReport) or report.ready):
            self._restarts_when_well = self.instance.restarts
        if is_news:
            self._monitor.on_news()


def _gist(report: MemberReport | None) -> object:
    fields = {"problem", "ready", "device", "model", "connected", "in_use", "draining", "assignment"}
    fields |= {"has_requests"} if isinstance(report, GatewayReport) and not report.connected else set()  # to wake
    return report and report.model_dump(include=fields)


class Monitor:
    def __init__(self, on_news: Callable[[], None]) -> None:
        self.on_news = on_news
        self.tls: ssl.SSLContext | None = None
        self.uid = ""
        self.assignment: Assignment | None = None
        self.digest: str | None = None
        self.hurry = True
        self._checkers: dict[str, _Checker] = {}

    @property
    def interval(self) -> float:
        return self.assignment.fault_tolerance.health_interval_seconds if self.assignment else 1

    async def track(self, uid: str, instances: Mapping[str, Instance]) -> dict[str, ProbeResult]:
        is_first_look, self.uid = not self.uid, uid
        for name in self._checkers.keys() - instances.keys():
            self._checkers.pop(name).task.cancel()
        for name, instance in instances.items():
            if name in self._checkers:
                self._checkers[name].update(instance)
            else:
                self._checkers[name] = _Checker(self, name, instance)
        for checker in self._checkers.values() if is_first_look else ():
            if checker.instance.address.host:  # a new operator must not judge pods that it has not asked yet
                await checker.checked.wait()
        return {name: checker.probe() for name, checker in self._checkers.items()}

    def without_certificates(self) -> list[str]:
        """Members that show none which the operator accepts, and may serve all the same.

        That is so if the operator lost its keys or was away until they expired, up to when kubelets bring the new ones.
        """
        return [name for name, checker in self._checkers.items() if checker.is_late()]

    def assign(self, assignment: Assignment) -> None:
        if assignment != self.assignment:
            self.assignment, self.digest = assignment, assignment.digest()
            for checker in self._checkers.values():
                checker.wake.set()

    def forgive(self) -> None:
        """Forget the misses so far, because they may have been the operator's own fault."""
        for checker in self._checkers.values():
            checker.misses = 0

    async def close(self) -> None:
        await self.track(self.uid, {})

"""An operator's price: all that is worked out once for each signature."""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import dataclass, replace

from musasim.bridge.torch.timing.calls import Call, Work
from musasim.bridge.torch.timing.operators import work_of
from musasim.hardware.profile import Profile
from musasim.model.kernel import kernel_work


@dataclass(eq=False, slots=True)
class Price:
    name: str
    seconds: float
    """The GPU's, for all its kernels."""
    load: float
    """The share of them in which it is not merely waiting out a latency."""
    workspace: int
    host: dict[str, int]
    """How often it pays each of the profile's `pytorch` times."""
    is_planned: bool
    is_fallback: bool
    with_tf32: Price | None = None


def price_of(profile: Profile, call: Call) -> Price:
    work, is_fallback = work_of(call)
    price = _price(profile, call.name, work, is_fallback)
    if not call.tf32 and (faster := work_of(replace(call, tf32=True))[0]) != work:
        price.with_tf32 = _price(profile, call.name, faster, is_fallback)
    return price


def _price(profile: Profile, name: str, work: Work, is_fallback: bool) -> Price:
    kernels = [*map(functools.cache(functools.partial(kernel_work, profile)), work.launches)]
    busy, latency = sum(each.seconds for each in kernels), sum(each.latency for each in kernels)
    host = Counter({"operator_time": 1, "launch_time": len(kernels)})
    host.update(work.host)
    return Price(
        name,
        busy + latency,
        busy and busy / (busy + latency),
        work.workspace,
        dict(host),
        work.is_planned,
        is_fallback,
    )

"""Distinct types for the names of stations and sites."""

from typing import NewType

StationId = NewType("StationId", str)
"""An owner's enrolled identity: it connects, trains, has a trust value and is paid."""

SiteId = NewType("SiteId", str)
"""A location in a station's data: it has a demand series, a forecast and a plan."""

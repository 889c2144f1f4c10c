"""Alerts: their log, their snapshots, and their delivery to a webhook and an MQTT broker."""

from darkserve.streams.alerts.alert import Alert
from darkserve.streams.alerts.service import AlertService
from darkserve.streams.alerts.settings import AlertSettings

__all__ = ["Alert", "AlertService", "AlertSettings"]

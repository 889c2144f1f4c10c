import pytest

from darkserve.streams.alerts import AlertService, AlertSettings, delivery
from tests.alerts.receivers import Hook, Mosquitto


@pytest.fixture
def hook():
    with Hook() as hook:
        yield hook


@pytest.fixture
def broker(tmp_path):
    with Mosquitto(tmp_path) as broker:
        yield broker


@pytest.fixture
def service(monkeypatch, tmp_path):
    """It tries again quickly. Its `use` takes the keys of [alerts]."""
    monkeypatch.setattr(delivery, "FIRST_PAUSE_SECONDS", 0.005)
    monkeypatch.setattr(delivery, "LONGEST_PAUSE_SECONDS", 0.02)
    service = AlertService()
    service.use = lambda **table: service.configure(AlertSettings.from_table(table, tmp_path))
    yield service
    service.close()

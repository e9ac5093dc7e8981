from types import SimpleNamespace

from clinfer.device import energy


def test_of_like_cards_the_busiest_counts(monkeypatch, tmp_path):
    cards = [SimpleNamespace(name=name, millijoules=5000, busy=0) for name in ("A", "A", "B")]
    nvml = SimpleNamespace(
        NVMLError=OSError,
        nvmlDeviceGetName=lambda card: card.name,
        nvmlDeviceGetTotalEnergyConsumption=lambda card: card.millijoules,
        nvmlDeviceGetUtilizationRates=lambda card: SimpleNamespace(gpu=card.busy),
    )
    monkeypatch.setattr(energy, "nvidia_cards", lambda: (nvml, cards))
    meter = energy.EnergyMeter("A", "gpu", system=tmp_path)
    meter.resume()
    for card, spent, busy in zip(cards, (1000, 3000, 9000), (10, 80, 100), strict=True):
        card.millijoules, card.busy = card.millijoules + spent, busy
    meter.sample_load()
    meter.pause()
    assert (meter.sensor, meter.joules(), meter.utilisation()) == ("NVML", 3, 0.8)

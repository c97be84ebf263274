from shapelog.core.cards import CARDS, card_named


def test_a_device_name_gives_its_own_card_or_none():
    assert [card_named(card.name) for card in CARDS.values()] == list(CARDS.values())
    assert card_named("NVIDIA A100-SXM4-40GB").gb_per_second == 1555
    for name in ("NVIDIA H100 NVL", "NVIDIA GH200 480GB", "NVIDIA GeForce RTX 4090 D", None):
        assert card_named(name) is None


def test_rates_by_dtype():
    a100 = CARDS["a100"]
    assert (a100.peak_flops("f16"), a100.peak_flops("f8e4m3fn")) == (312e12, None)
    assert (a100.peak_flops("f32"), a100.peak_flops("f32", tf32=True)) == (19.5e12, 156e12)

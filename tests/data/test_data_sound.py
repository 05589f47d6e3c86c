"""Sound files, mel conventions, and training sets of clips."""

import io
import tracemalloc
from dataclasses import replace

import av
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sounds import TINY_MEL, save, voice

from gan_ddp.data.fields import Audio, Mels, UnusableFile
from gan_ddp.data.loading import data_config, open_clips
from gan_ddp.data.sound.mel import Mel, MelSpectrogram
from gan_ddp.data.sound.streaming import overlapped
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError
from gan_ddp.models.audio.vocos import PUBLISHED_MEL

MEL = Mel(8000, **TINY_MEL)


def clips(folder, mel=MEL, peaks=None, **keys):
    return open_clips(data_config(source=folder, **{"segment": 256} | keys), Group(), None, mel, peaks)


def decode(path, rate=16_000):
    return Audio((1,), rate=rate).decode_file(path.read_bytes(), path.name)


@pytest.mark.parametrize(
    ("name", "codec", "rate", "channels", "error"),
    [
        ("a.wav", "pcm_u8", 16_000, 1, 0.05),
        ("a.wav", "pcm_s16le", 44_100, 2, 0.002),
        ("a.wav", "pcm_s24le", 16_000, 6, 1e-6),
        ("a.wav", "pcm_s32le", 96_000, 8, 0.002),
        ("a.wav", "pcm_f64le", 8000, 1, 0.005),
        ("a.flac", "flac", 22_050, 2, 0.002),
        ("a.aiff", "pcm_s16be", 16_000, 1, 1e-3),
        ("a.mp3", "libmp3lame", 44_100, 2, 0.1),
        ("a.ogg", "libopus", 48_000, 1, 0.2),
        ("a.m4a", "aac", 32_000, 1, 0.2),
    ],
)
def test_every_format_gives_the_mean_of_its_channels_at_the_models_rate(tmp_path, name, codec, rate, channels, error):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else [1]
    frame = decode(save(tmp_path / name, np.outer(gains, voice(0.5, rate)), rate, codec))
    expected = voice(0.5, 16_000)
    assert frame.size == (rate,)
    assert 0 <= len(frame.values) - len(expected) <= (512 if codec == "aac" else 0)  # AAC fills its last frame.
    assert np.linalg.norm((frame.values[:8000, 0] - expected)[100:-100]) < error * np.linalg.norm(expected)


def test_what_the_rate_cannot_hold_is_filtered_out_and_not_folded_down(tmp_path):
    whistle = 0.5 * np.sin(2 * np.pi * 11_000 * np.arange(22_050) / 44_100)
    assert np.abs(decode(save(tmp_path / "a.wav", whistle, 44_100)).values[100:-100]).max() < 1e-3


def test_headerless_and_joined_files_are_read(tmp_path):
    assert len(decode(save(tmp_path / "a.g722", voice(0.5, 16_000), 16_000, "g722")).values) == 8000
    parts = [save(tmp_path / "a.mp2", voice(0.5, rate), rate, "mp2").read_bytes() for rate in (32_000, 48_000)]
    (tmp_path / "a.mp2").write_bytes(b"".join(parts))
    assert len(decode(tmp_path / "a.mp2").values) == pytest.approx(16_000, abs=1000)


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "other.wav", voice(0.1, 8000), 8000)
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile other.wav\n")
    with av.open(io.BytesIO((tmp_path / "list.wav").read_bytes())) as unguarded:
        assert next(unguarded.decode(audio=0)).samples
    with pytest.raises(UnusableFile):
        decode(tmp_path / "list.wav")


@settings(derandomize=True, max_examples=60, database=None, deadline=None)
@given(st.integers(0, 400), st.lists(st.tuples(st.integers(0, 60), st.integers(0, 255)), max_size=3))
def test_a_damaged_file_gives_finite_samples_or_a_reason(length, changes):
    Audio((1,), rate=8000).write(torch.tensor(voice(0.02, 8000))[None], file := io.BytesIO())
    content = bytearray(file.getvalue())
    for place, value in changes:
        content[place] = value
    try:
        values = Audio((1,), rate=8000).decode(bytes(content[:length])).values
    except UnusableFile as reason:
        assert str(reason).startswith(("it ", "some "))
    else:
        assert len(values) and np.isfinite(values).all()


@pytest.mark.slow
@pytest.mark.parametrize("mel", [Mel(), PUBLISHED_MEL, Mel(16_000, bands=40, window=800, hop=200, low=80, high=7600)])
def test_mels_equal_those_of_transformers(mel):
    from transformers import audio_utils

    wave = voice(0.5, mel.rate) + np.random.default_rng(0).normal(0, 0.01, mel.rate // 2).astype(np.float32)
    is_slaney = mel.style == "hifigan"
    norm, scale, floor = ("slaney", "slaney", 1e-5) if is_slaney else (None, "htk", 1e-7)
    filters = audio_utils.mel_filter_bank(513, mel.bands, mel.low, mel.high or mel.rate / 2, mel.rate, norm, scale)
    window = audio_utils.window_function(mel.window or 1024, frame_length=1024)
    wave[-3000:] = 0  # Down to the floor.
    padded = wave if mel.centred else np.pad(wave, (1024 - mel.hop) // 2, "reflect")
    powers = audio_utils.spectrogram(padded, window, 1024, mel.hop, power=2.0, center=mel.centred, dtype=np.float64)
    expected = np.log(np.maximum(filters.T @ np.sqrt(powers + 1e-9 * is_slaney), floor))
    found = MelSpectrogram(mel).double()(torch.tensor(wave).double()[None, None])[0]
    assert found.shape == (mel.bands, mel.frames(len(wave)))
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


def as_file(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


@pytest.mark.parametrize("mel", [Mel(), PUBLISHED_MEL])
def test_mels_that_cannot_be_the_models_are_refused(mel):
    field, wave = Mels((mel.bands,), mel=mel), torch.tensor(np.append(voice(0.3, mel.rate), np.zeros(2000, "f4")))
    own = MelSpectrogram(mel)(wave).numpy()
    for form in (own, own.T, own[None], own.astype(np.float64)):
        np.testing.assert_array_equal(field.decode(as_file(form)).values, own.T)
    field.decode(as_file(MelSpectrogram(mel)(wave.sign()).numpy()))  # As loud as a file can be.
    other = replace(mel, style="vocos" if mel.style == "hifigan" else "hifigan")
    wrong = [own[1:], own[0], own * 20 / np.log(10), np.exp(own), (own - own.min()) / np.ptp(own), own * np.nan]
    wrong += [own.astype(int), own + np.log(2**15), *[MelSpectrogram(other)(wave).numpy()] * (mel.style == "hifigan")]
    for values in wrong:
        with pytest.raises(UnusableFile, match=f"as G.mel does: {mel.bands} bands"):
            field.decode(as_file(values))


@settings(derandomize=True, max_examples=60, database=None, deadline=None)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.integers(1, 12), st.integers(1, 5), st.integers(1, 3))
def test_pieces_join_to_the_whole_result(lengths, piece, reach, scale):
    def run(x):
        assert x.shape[-1] <= piece + 2 * reach
        return torch.conv1d(x, torch.ones(1, 1, 2 * reach + 1), padding=reach).repeat_interleave(scale, -1)

    signal = torch.arange(sum(lengths)).float().square()[None]
    whole = torch.conv1d(signal, torch.ones(1, 1, 2 * reach + 1), padding=reach).repeat_interleave(scale, -1)
    assert torch.equal(torch.cat(list(overlapped(run, signal.split(lengths, -1), piece, reach, scale)), -1), whole)


def test_a_corpus_as_people_have_it(tmp_path, capsys):
    save(tmp_path / "wavs/short.wav", voice(0.01, 8000), 8000)
    save(tmp_path / "wavs/low.wav", voice(0.2, 4000, 1), 4000)
    save(tmp_path / "wavs/quiet.flac", 0.2 * voice(0.2, 16_000, 2), 16_000, "flac")
    save(tmp_path / "wavs/silent.wav", 1e-3 * voice(0.2, 8000, 3), 8000)
    save(tmp_path / "wavs/nan.wav", np.full(800, np.nan), 8000, "pcm_f32le")
    (tmp_path / "wavs/broken.mp3").write_bytes(b"no sound")
    (tmp_path / "metadata.csv").write_text('short|He said, "a\nlow|b, c, d|e\n')
    data, said = clips(tmp_path, peaks=(-6, -6), held_out=0), capsys.readouterr().err
    for part in ("2 unusable recording", "broken.mp3: it is damaged", "nan.wav: some", "low.wav: 4000 Hz"):
        assert part in said
    assert data.stems() == [["low", "quiet", "short", "silent"]]
    peaks = [data.whole(at)["target"].abs().max().item() for at in range(4)]
    assert peaks[:3] == pytest.approx([10 ** (-6 / 20)] * 3) and peaks[3] < 0.01

    batch = data.samples(range(4), seeds=range(4))
    assert (batch["target"].shape, batch["input"].shape) == ((4, 1, 256), (4, 8, 16))
    torch.testing.assert_close(batch["input"], MelSpectrogram(MEL)(batch["target"]))
    assert batch["target"][2, 0, 70:80].any() and not batch["target"][2, 0, 80:].any()
    assert torch.equal(data.samples([1], [1])["target"][0], batch["target"][1])
    assert not torch.equal(data.samples([1], [2])["target"][0], batch["target"][1])
    uncached = clips(tmp_path, peaks=(-6, -6), held_out=0, cache=False)
    assert torch.equal(uncached.samples(range(4), seeds=range(4))["target"], batch["target"])

    varied = clips(tmp_path, peaks=(-6, -1), held_out=0).samples([2] * 50, range(50))["target"].abs().amax((1, 2))
    assert 0.5 < varied.min() < 0.55 and 0.85 < varied.max() < 0.9


def test_what_is_held_out_follows_from_the_sound_alone(tmp_path):
    def held_out(folder, mel=MEL):
        return sorted(int(stem[1:]) for stem in clips(tmp_path / folder, mel, held_out=0.3).held_out.stems()[0])

    for number in range(16):
        samples = np.round(voice(0.1, 8000, number) * 2**15) / 2**15
        save(tmp_path / f"first/a{number}.wav", samples, 8000)
        save(tmp_path / f"second/b{number}.flac", samples, 8000, "flac")
    assert held_out("first") == held_out("second") == held_out("first", replace(MEL, rate=6000))
    assert 1 < len(held_out("first")) < 10


@pytest.mark.slow
def test_a_long_recording_is_many_clips_and_is_never_in_memory(tmp_path):
    ramp = np.linspace(0, 0.9, 8000 * 600, dtype=np.float32)  # A sample's value tells its place.
    save(tmp_path / "long.wav", ramp, 8000)
    save(tmp_path / "brief.wav", -ramp[-800:], 8000)
    clips(tmp_path, replace(MEL, rate=4000))  # Imports take memory too.
    tracemalloc.start()
    data = clips(tmp_path, replace(MEL, rate=16_000), held_out=0.2)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 0.5 * 2 * ramp.nbytes
    assert len(data) + len(data.held_out) == 61 and 5 < len(data.held_out) < 20
    trained = data.samples([*range(len(data))] * 4, range(4 * len(data)))["target"][:, 0, [0, -1]]
    for at in range(len(data.held_out)):
        first, last = data.held_out.whole(at)["target"][0, 0, [50, -50]]
        assert not ((first < trained) & (trained < last)).any()


@pytest.mark.parametrize("mel", [MEL, replace(MEL, style="vocos", centred=True)])
def test_stored_mels_pair_by_stem_and_line_up(tmp_path, mel):
    def store(change):
        for number, wave in enumerate(waves):
            np.save(tmp_path / f"{number}.npy", change(wave).numpy())
        return clips(tmp_path, mel, (-1, -1), inputs=tmp_path, held_out=0)

    spectrogram, draws = MelSpectrogram(mel), np.random.default_rng(0)
    waves = [torch.tensor(draws.normal(0, 0.1, length).astype("f4")) for length in (1000, 2001, 100)]
    for number, wave in enumerate(waves):
        save(tmp_path / f"{number}.wav", wave.numpy(), 8000, "pcm_f32le")
    data = store(lambda wave: spectrogram(wave) + 0.25)
    batch = data.samples([0, 1, 1, 2], range(4))
    assert not data.notes and batch["input"].shape == (4, 8, mel.frames(256))
    inner = (batch["input"] - spectrogram(batch["target"]))[:3, :, 2:-2]
    torch.testing.assert_close(inner, torch.full_like(inner, 0.25), atol=1e-4, rtol=0)

    with pytest.raises(UserError, match="other numbers of frames"):
        store(MelSpectrogram(replace(mel, hop=20)))
    with pytest.raises(UserError, match="not those of their recordings"):
        store(lambda wave: spectrogram(wave) - 3)
    (tmp_path / "1.npy").unlink()
    with pytest.raises(UserError, match=r"(?s)no partner.*1\.wav"):
        clips(tmp_path, mel, inputs=tmp_path)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"segment": 250}, "Set it to 256"),
        ({"conditional": True}, "no use for it"),
        ({"inputs": "a.npy"}, "data.inputs"),
    ],
)
def test_mistakes_name_their_mend(tmp_path, keys, message):
    with pytest.raises(UserError, match=message):
        clips(tmp_path, **keys)

"""Addresses as they may be shown. A secret can stand in any part of one, so only what is known to be harmless stays."""

import re

HIDDEN = "***"
STREAM_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https")

# Those of camera makers' addresses, and those that people name their cameras with.
_WORDS = """
    action amp api app av avc axis bin camera cameras cam cams capture cgi chan channel channels chn ch codec
    compression current default detect device docs ext feed flv format fps frame h264 h265 hd hevc high hls html image
    img index input ipcam isapi jpeg jpg live low m3u8 main master media medium mjpeg mjpg monitor mp4 mpeg mpegts
    multicast onvif output picture play playlist preview primary profile proto quality real resolution rtmp rtsp sd
    sdp secondary server shot size snap snapshot src still stream streaming streams sub test track tracks trk ts type
    unicast video view web webcam
    aisle alley attic baby back balcony barn basement bay bed bell bird building car cellar corridor counter deck dock
    door down drive early east entrance entry exit factory fence field floor front garage garden gate ground hall home
    house in inside kitchen lab lane late left lift line living loading lobby lot lower my north nursery office out
    outside park parking path patio pet pool porch reception rear right road roof room shed shop side site south
    stable stairs store street terrace top up upper ware way west window work yard zone
""".split()  # noqa: SIM905
_NUMBER = r"(?<!\d)(?:\d{1,3}|\d\d0\d)(?!\d)"  # 1601 is the main stream of a recorder's 16th channel
_PHRASE = re.compile(rf"(?:{'|'.join(_WORDS)}|{_NUMBER}|[-_.])*|[a-z]\d{{0,2}}|\d{{3,4}}(?:p|x\d{{3,4}})", re.I)
_LONGEST_PHRASE = 40
_SETTING = re.compile(r"([/?&;_])([a-z]+)=([a-z0-9.-]+)(?=$|[&;_])", re.I)

_HOST = r"(?:\[[0-9a-fA-F:.]+(?:%\w+)?\]|[\w.-]+)(?::\d{1,5})?"
_STARTS_WITH_HOST = rf"{_HOST}(?=/|\?\w+=|\?\*|$)"
_SCHEME = rf"(?:[a-z][a-z0-9+]{{1,15}}:/{{2,}}|(?:{'|'.join(STREAM_SCHEMES)}):/)"  # pathlib leaves one slash
_LOGIN_WITH_SPACES = rf"(?!{_HOST}/)[^\s/]*:(?:(?!://).){{0,200}}@(?=\S)"
_ADDRESS_IN_TEXT = re.compile(rf"({_SCHEME}(?:{_LOGIN_WITH_SPACES})?\S*?)(?=['\"`]?[:,.;)]?(?:\s|$))", re.I)
_ADDRESS_WITH_NO_SCHEME = re.compile(
    rf"""(?<![^\s'"`])(?://)?[\w.-]{{2,64}}:[^\s/\\]{{1,200}}@{_HOST}[^\s'"`]*?(?=['"`]|[:,.;)]?(?:\s|$))"""
)
_PUBLIC_DOWNLOAD = re.compile(r"https://github\.com/[\w-]+/darknet/releases/download/[\w./-]+")


def redact(text: str) -> str:
    """The text with each address in it as `redact_address` gives it."""
    if ":/" in text:
        text = _ADDRESS_IN_TEXT.sub(lambda found: redact_address(found[0]), text)
    return _ADDRESS_WITH_NO_SCHEME.sub(HIDDEN, text) if "@" in text else text


def redact_address(address: str) -> str:
    """The scheme, the host, the port, and what is made of known words and small numbers. `***` stands for the rest."""
    if _PUBLIC_DOWNLOAD.fullmatch(address):
        return address
    scheme = re.match(_SCHEME, address, re.I)
    if not scheme:
        return HIDDEN
    _, place = split_login(address[scheme.end() :])
    if not place:
        return scheme[0]
    host = re.match(_STARTS_WITH_HOST, place)
    if not host or may_hold_login(place):
        return scheme[0] + HIDDEN
    return scheme[0] + host[0] + _redact_path(place[host.end() :])


def split_login(after_scheme: str) -> tuple[str, str]:
    """`me:secret@cam/main` gives `me:secret` and `cam/main`.

    Users paste passwords as they are, so a login runs to the last @ that lies before a path with a query.
    """
    if re.match(_STARTS_WITH_HOST, after_scheme):
        return "", after_scheme
    pieces = after_scheme.split("@")
    count = 0
    while count < len(pieces) - 1 and not re.search(r"[?&_]\w{1,40}=", pieces[count].partition("/")[2]):
        count += 1
    return "@".join(pieces[:count]), "@".join(pieces[count:])


def may_hold_login(place: str) -> bool:
    """Whether an @ after the host may end a password instead: `me:12/34@cam` reads as a host, a port and a path."""
    before, at, after = place.partition("@")
    return bool(at) and ("=" not in before or "/" in after)


def _redact_path(path: str) -> str:
    """Of a path and its query. From the first part that may be a setting on, a slash may lie within a password."""
    settings = re.search(r"/[^/?]*[=&;#]|\?", path)
    start = settings.start() if settings else len(path)
    parts = [part if _is_harmless(part) else HIDDEN for part in path[:start].split("/")]
    return "/".join(parts) + _redact_settings(path[start:])


def _redact_settings(settings: str) -> str:
    """`?user=me&pwd=x&channel=1` gives `?***&channel=1`."""
    shown = ""
    position = 0
    for setting in _SETTING.finditer(settings):
        if _is_harmless(setting[2]) and len(setting[2]) > 1 and _is_harmless(setting[3]):
            shown += _hide(settings[position : setting.start()]) + setting[0]
            position = setting.end()
    return shown + _hide(settings[position:])


def _hide(text: str) -> str:
    """All but the separator that it starts with."""
    return text[0] + HIDDEN if text else ""


def _is_harmless(part: str) -> bool:
    is_code = re.fullmatch(r"[-_.\d]{5,}", part)
    return len(part) <= _LONGEST_PHRASE and not is_code and bool(_PHRASE.fullmatch(part))

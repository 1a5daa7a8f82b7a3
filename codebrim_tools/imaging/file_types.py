"""The kinds of file, other than readable images, that lie in a directory of images."""

from contextlib import suppress

from codebrim_tools.storage.sources import FileRef, split_name
from codebrim_tools.system.errors import CodebrimError


def _parse_suffixes(text: str) -> tuple[str, ...]:
    return tuple(f".{suffix}" for suffix in text.split())


PROXY_SUFFIXES = _parse_suffixes("lrf lrv")  # a camera's low-resolution copy of a video
VIDEO_SUFFIXES = PROXY_SUFFIXES + _parse_suffixes(
    "264 265 3g2 3gp 3gpp asf av1 avi dav divx dv f4v flv h264 h265 hevc ivf m1v m2p m2t m2ts m2v m4v mj2 mjpeg mjpg "
    "mkv mod mov mp4 mpe mpeg mpg mts mxf nut ogm ogv qt rm rmvb tod ts vob vro webm wmv wtv y4m"
)
_RAW_SUFFIXES = _parse_suffixes(
    "3fr ari arq arw bay braw cap cr2 cr3 crm crw dcr dcs dng drf eip erf fff gpr iiq k25 kdc mdc mef mos mrw nef nev "
    "nrw orf ori pef ptx pxn r3d raf raw rw2 rwl rwz sr2 srf srw x3f"
)
_ARCHIVE_SUFFIXES = _parse_suffixes("7z bz2 gz rar tar tgz xz zip zst")
_SIDECAR_SUFFIXES = _parse_suffixes(
    "aae bdm bin bnp cpi ctg dop inp int mpl mrk nav obs pp3 rtk scr srt thm xmp "  # cameras and photo editors
    "cpg dbf dwg gpkg kmz las laz ovr qgz shp shx "  # GIS and CAD
    "csv doc docx htm html json lnk log md ods odt pdf ppt pptx rtf tsv txt xls xlsm xlsx xml yaml yml "  # documents
    "aac m4a mp3 wav "  # voice memos
    "cache db npy npz onnx pt safetensors sqlite sqlite-journal sqlite-shm sqlite-wal weights"  # models and indexes
)


def list_videos(names: list[str]) -> list[str]:
    """The videos among `names`, without proxies of the others. GoPro's proxy of GX010001.MP4 is GL010001.LRV."""

    def get_recording(name: str) -> tuple[str, str]:
        directory, stem, _ = split_name(name)
        return directory, stem[2:] if stem.startswith("G") else stem

    videos = [name for name in names if name.lower().endswith(VIDEO_SUFFIXES)]
    recordings = {get_recording(name) for name in videos if not name.lower().endswith(PROXY_SUFFIXES)}
    return [
        name for name in videos if not name.lower().endswith(PROXY_SUFFIXES) or get_recording(name) not in recordings
    ]


def _is_text_file(file: FileRef) -> bool:
    with suppress(OSError, CodebrimError), file.source.open_checked(file.name) as stream:
        return min(stream.read(4096), default=9) >= 9  # no control character below the tab
    return False


def describe_unsupported_file(file: FileRef) -> str | None:
    """Why `file`, which has no image or video suffix, is not inspected; None for a sidecar, which holds no image."""
    suffix = split_name(file.name)[2]
    if suffix in _RAW_SUFFIXES:
        return "raw images are not read; export them as JPEG"
    if suffix in _ARCHIVE_SUFFIXES:
        return "an archive inside an input is not opened; unpack it"
    if suffix in _SIDECAR_SUFFIXES or _is_text_file(file):
        return None
    return "unknown file type; if it is an image or a video, save it as JPEG or MP4"

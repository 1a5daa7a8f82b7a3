"""The HTTP interface of a served survey."""

import sqlite3

import msgspec
from flask import Blueprint, Flask, Response, abort, request, send_file

from codebrim_tools.imaging.image_io import encode_jpeg
from codebrim_tools.report.survey_page import render_application_page, render_summary
from codebrim_tools.server.commands import Command
from codebrim_tools.server.jobs import SurveyJobs
from codebrim_tools.server.session import ReviewSession, read_unmeasured_survey
from codebrim_tools.storage.files import decode_json
from codebrim_tools.survey.editor import SurveyEditor
from codebrim_tools.survey.opening import connect_store
from codebrim_tools.survey.pictures import PREVIEW_SIZE
from codebrim_tools.survey.records import Review
from codebrim_tools.survey.sources import read_original
from codebrim_tools.system.errors import CodebrimError

_MAX_REGION_SIZE = 2048  # pixels of a side, as it is sent
_JPEG_QUALITY = 93
_HEADERS = {
    "Content-Security-Policy": "frame-ancestors 'none'",  # the page's own policy is in its head
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def _send_json(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, mimetype="application/json")


def _send_jpeg(content: bytes) -> Response:
    return Response(content, mimetype="image/jpeg", headers={"Cache-Control": "private, max-age=3600"})


def _create_image_routes(name: str, session: ReviewSession) -> Blueprint:
    """Images are addressed by digest and pictures by their stored names, so no request names a path."""
    routes = Blueprint(name, __name__, url_prefix=f"/{name}/<digest>")

    def read_picture(file_name: str | None) -> bytes | None:
        path = (session.directory / "pictures" / str(file_name)).resolve()
        return path.read_bytes() if path.parent == session.directory / "pictures" and path.is_file() else None

    @routes.get("/preview.jpg")
    def get_preview(digest: str) -> Response:
        image = session.find_image(digest) or abort(404)
        content = read_picture(image.preview)
        return _send_jpeg(content or encode_jpeg(read_original(image, session.directory, PREVIEW_SIZE).pixels))

    @routes.get("/pictures/<file_name>")
    def get_picture(digest: str, file_name: str) -> Response:
        image = session.find_image(digest) or abort(404)
        return _send_jpeg((file_name in image.list_pictures() and read_picture(file_name)) or abort(404))

    @routes.get("/<int:x1>,<int:y1>,<int:x2>,<int:y2>/<int:width>,<int:height>.jpg")
    def get_region(digest: str, x1: int, y1: int, x2: int, y2: int, width: int, height: int) -> Response:
        image = session.find_image(digest) or abort(404)
        is_inside = x1 < x2 <= image.size[0] and y1 < y2 <= image.size[1]
        if not (is_inside and min(width, height) > 0 and max(width, height) <= _MAX_REGION_SIZE):
            abort(404)
        pixels = session.reader.read_region(image, (x1, y1, x2, y2), (width, height))
        return _send_jpeg(encode_jpeg(pixels, _JPEG_QUALITY))

    return routes


def _create_survey_routes(session: ReviewSession, jobs: SurveyJobs, has_previous: bool) -> Blueprint:
    routes = Blueprint("api", __name__, url_prefix="/api")

    @routes.get("/index")
    def get_index() -> Response:
        return _send_json(session.read_index() | {"hasPrevious": has_previous})

    @routes.get("/changes/<int:revision>")
    def get_changes(revision: int) -> Response:
        return _send_json(session.read_changes(revision))

    @routes.get("/details/<digest>")
    def get_details(digest: str) -> Response:
        return _send_json(session.read_details(digest))

    @routes.get("/summary")
    def get_summary() -> Response:
        with connect_store(session.directory) as store:
            return _send_json(render_summary(read_unmeasured_survey(store)))

    @routes.post("/review")
    def save_review() -> Response:
        session.apply_review(decode_json(request.get_data(), Review))
        return _send_json(None)

    @routes.post("/command")
    def run_command() -> Response:
        command = decode_json(request.get_data(), Command)
        with connect_store(session.directory) as store, store.transaction():
            command.apply_to(SurveyEditor(store, session.get_author(store)))
        return _send_json(None)

    @routes.post("/proposals")
    def propose_merges() -> Response:
        jobs.propose_merges()
        return _send_json(None)

    @routes.post("/assessment")
    def assess_conditions() -> Response:
        return _send_json(jobs.assess_conditions())

    @routes.post("/comparison")
    def compare_with_previous() -> Response:
        return _send_json(jobs.compare_with_previous(use_cache="cached" in request.args))

    @routes.post("/export/<any(pdf, xlsx):kind>")
    def export_report(kind: str) -> Response:
        return send_file(jobs.export_report(kind), as_attachment=True)

    return routes


def create_application(session: ReviewSession, jobs: SurveyJobs, previous: ReviewSession | None) -> Flask:
    application, page = Flask(__name__, static_folder=None), render_application_page()
    application.add_url_rule("/", "page", lambda: page)
    application.register_blueprint(_create_survey_routes(session, jobs, bool(previous)))
    application.register_blueprint(_create_image_routes("images", session))
    if previous:
        application.register_blueprint(_create_image_routes("previous", previous))
    # The front end shows a 400 to the user, and retries after a 503.
    for error_type, status in ((CodebrimError, 400), (msgspec.DecodeError, 400), (sqlite3.Error, 503), (OSError, 503)):
        application.register_error_handler(error_type, lambda error, code=status: _send_json(str(error), code))

    @application.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    return application

"""Reads the replies of the routes that look inside a buffer."""


def shown(item):
    return {field["name"]: field for field in item["fields"]}


def text(field):
    (cell,) = field["value"]["cells"]
    return cell["text"]


def ids_of(page):
    return [int(item["id"]) for item in page["items"]]

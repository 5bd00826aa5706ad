"""Builds HTML in which a string is always text."""

from __future__ import annotations

from collections.abc import Iterable
from xml.etree.ElementTree import Element

from stoker.doctor.formats import words

Content = Element | str | None | Iterable["Content"]


def tag(name: str, /, *content: Content, **attributes: object) -> Element:
    """An attribute's underscores become hyphens, and `kind` is its class."""
    element = Element(name)
    for attribute, value in attributes.items():
        text = f"{value:.2f}" if isinstance(value, float) else words.visible(value)
        element.set("class" if attribute == "kind" else attribute.replace("_", "-"), text)
    _fill(element, content)
    return element


def _fill(element: Element, content: Content) -> None:
    if isinstance(content, Element):
        element.append(content)
    elif isinstance(content, str):
        text = words.visible(content, keep="\n\t")
        if len(element):
            element[-1].tail = (element[-1].tail or "") + text
        else:
            element.text = (element.text or "") + text
    elif content is not None:
        for part in content:
            _fill(element, part)

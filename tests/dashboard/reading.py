"""Read a page without a browser."""

import html
import re


def words(response, status=200):
    assert response.status_code == status, response.text
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def listed(response):
    return [int(id) for id in re.findall(r'<tr id="(?:job|run)-(\d+)"', response.text)]


async def follow(client, response, direction):
    [href] = re.findall(rf'rel="{direction}"[^>]* href="([^"]*)"', response.text)
    return await client.get(f"http://localhost{html.unescape(href)}")


def steps(response):
    return re.findall(r'<g class="step ([^"]*)"', response.text)

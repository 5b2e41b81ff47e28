"""What a test sees of a report in the browser, and does with it."""


def names(page, section):
    return page.locator(f"{section} td.key").all_text_contents()


def figures(page, section):
    return set(page.locator(f"{section} figure:visible code").all_text_contents())


def on_screen(page, selector):
    box, size = page.locator(selector).first.bounding_box(), page.viewport_size
    return all(
        0 <= box[start] <= size[length] - box[length] for start, length in (("x", "width"), ("y", "height"))
    )


def go_to_point(page, chart, *keys):
    page.focus(chart)
    for key in keys:
        page.keyboard.press(key)
    return page.text_content("#tip")


def click_cursor(page):
    box = page.locator(".cursor:visible").bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)


def pasted(page):
    page.evaluate("document.body.append(Object.assign(document.createElement('textarea'), {id: 'paste'}))")
    page.press("#paste", "ControlOrMeta+V")
    return page.evaluate("document.body.removeChild(document.getElementById('paste')).value")

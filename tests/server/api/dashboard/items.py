"""The parts of the tab "Look inside"."""


def field(tab, name):
    return tab.card("Item").locator(f"dt:has(bdi:text-is('{name}')) + dd")


def stored(tab, name):
    return field(tab, name).locator("pre")


def picks(tab):
    return tab.card("Items").get_by_role("listitem").get_by_role("link")


def order_by(tab, label):
    tab.page.get_by_label("Order").select_option(label=label)

"""Scripts that read what the charts have drawn."""

# How many pixels of a chart have a colour, which its axes and labels do not.
INKED = """canvas => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    let count = 0;
    for (let at = 0; at < data.length; at += 4) {
        const pixel = data.slice(at, at + 3);
        count += data[at + 3] > 128 && Math.max(...pixel) - Math.min(...pixel) > 80;
    }
    return count;
}"""

"""Scripts that read what the charts have drawn."""

# How many pixels of a chart have a colour, which its axes and labels do not. The second argument
# limits that to a part of its width.
INKED = """(canvas, part) => {
    const [left, right] = (part ?? [0, 1]).map((share) => Math.round(share * canvas.width));
    // Chromium warns if one canvas is read several times.
    const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
    copy.drawImage(canvas, 0, 0);
    const { data } = copy.getImageData(left, 0, right - left, canvas.height);
    let count = 0;
    for (let at = 0; at < data.length; at += 4) {
        const pixel = data.slice(at, at + 3);
        count += data[at + 3] > 128 && Math.max(...pixel) - Math.min(...pixel) > 80;
    }
    return count;
}"""

# To run before a page's own scripts. It keeps in `canvas.labels` the texts of the last drawing.
NOTE_LABELS = """{
    const context = CanvasRenderingContext2D.prototype;
    const { clearRect, fillText } = context;
    context.clearRect = function (...area) {
        this.canvas.labels = [];
        clearRect.apply(this, area);
    };
    context.fillText = function (text, x, y) {
        const size = this.measureText(text);
        this.canvas.labels.push({
            text,
            axis: this.textAlign === "center" ? "x" : "y",
            left: x - size.actualBoundingBoxLeft,
            right: x + size.actualBoundingBoxRight,
            top: y - size.actualBoundingBoxAscent,
            bottom: y + size.actualBoundingBoxDescent,
        });
        fillText.call(this, text, x, y);
    };
}"""

// Draws a field's images. Each canvas has exactly the image's pixels, and CSS enlarges it.

import { h } from "../dom.js";

function canvasOf({ width, height, channels }, bytes, index, label) {
  const image = new ImageData(width, height);
  const { data } = image;
  const step = channels === 3 ? 1 : 0;
  let from = index * width * height * channels;
  for (let to = 0; to < data.length; to += 4, from += channels) {
    data[to] = bytes.charCodeAt(from);
    data[to + 1] = bytes.charCodeAt(from + step);
    data[to + 2] = bytes.charCodeAt(from + 2 * step);
    data[to + 3] = 255;
  }
  const canvas = h("canvas", { width, height, role: "img", "aria-label": label });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

/** All of them, side by side. */
export function filmstrip({ name, picture }) {
  const { count, width, height } = picture;
  const bytes = atob(picture.data);
  const canvases = Array.from({ length: count }, (_, n) =>
    canvasOf(picture, bytes, n, `${name}, image ${n + 1} of ${count}`),
  );
  const strip = h("div.filmstrip", canvases);
  for (const [key, value] of Object.entries({ count, width, height })) {
    strip.style.setProperty(`--${key}`, value);
  }
  return strip;
}

export function thumbnail(picture, label) {
  return canvasOf(picture, atob(picture.data), 0, label);
}

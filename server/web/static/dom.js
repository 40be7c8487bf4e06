// DOM utilities.

const AUTO_SCROLL_THRESHOLD_PX = 30;

/** Return the element with this `id`, or null. */
export const getElement = (id) => document.getElementById(id);

/** Create an element with `properties` assigned. String children become text nodes, never HTML. */
export function createElement(tagName, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

/** Set the text of an ARIA live region if it differs, because screen readers repeat every write. */
export function setLiveRegionText(region, text) {
  if (region.textContent !== text) region.textContent = text;
}

/** Call `update`, then scroll `container` to the bottom unless the user had scrolled up. */
export function updateWithAutoScroll(container, update) {
  const distanceToBottom = container.scrollHeight - container.scrollTop - container.clientHeight;
  update();
  if (distanceToBottom < AUTO_SCROLL_THRESHOLD_PX) container.scrollTop = container.scrollHeight;
}

/** Make `link` download `text` as `fileName`, and release its previous blob. */
export function setDownloadLink(link, fileName, text) {
  URL.revokeObjectURL(link.href);
  Object.assign(link, { download: fileName, href: URL.createObjectURL(new Blob([text])) });
}

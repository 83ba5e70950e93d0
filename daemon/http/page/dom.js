// Element builders. Strings only become text nodes, so a user-supplied name is never parsed as markup.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const FIRST_HUE_DEGREES = 255;
const GOLDEN_ANGLE_DEGREES = 137.5;

const hueByDomain = new Map();
const renderedDataById = new Map();

// An attribute that starts with "--" is set as a CSS custom property. Falsy children other than 0 are skipped.
function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("--")) element.style.setProperty(name, value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat(2).filter((child) => child || child === 0));
  return element;
}

export function createHtml(tag, attributes = {}, ...children) {
  return populateElement(document.createElement(tag), attributes, children);
}

export function createSvg(tag, attributes = {}, ...children) {
  return populateElement(document.createElementNS(SVG_NAMESPACE, tag), attributes, children);
}

export function createPlaceholder(text) {
  return createHtml("p", { class: "empty" }, text);
}

export function createBadge(level, text) {
  return createHtml("span", { class: `badge ${level}` }, text);
}

// Returns the attributes that color an element by domain. The first call for a domain assigns the next hue.
export function getColorAttributes(domain) {
  if (!hueByDomain.has(domain)) {
    hueByDomain.set(domain, (FIRST_HUE_DEGREES + GOLDEN_ANGLE_DEGREES * hueByDomain.size) % 360);
  }
  return { "--hue": hueByDomain.get(domain) };
}

// The empty domain stands for zero-shot predictions.
export function createDomainName(domain) {
  const attributes = { class: "domain-name", title: domain, ...getColorAttributes(domain) };
  return createHtml("bdi", attributes, domain || "zero-shot");
}

// Replaces the children of the element `id` with `render(data)`.
// It does nothing while `data` is unchanged, which preserves a text selection or an open tooltip.
export function updateElement(id, data, render) {
  const serializedData = JSON.stringify(data);
  if (renderedDataById.get(id) === serializedData) return;
  const element = document.getElementById(id);
  const { scrollTop, scrollLeft } = element;
  element.replaceChildren(...[render(data)].flat().filter(Boolean));
  Object.assign(element, { scrollTop, scrollLeft });
  renderedDataById.set(id, serializedData);
}

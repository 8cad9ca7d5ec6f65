// Building and updating elements. Strings only ever become text nodes, so nothing on a tape can be markup.

const SVG = "http://www.w3.org/2000/svg";
// Controls that have no glyph, and marks that reorder text, with which an argument could pass for another.
const UNSEEN = /[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

/** An element from "tag.class.class", optional attributes, and children. Empty children are left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return filled(document.createElement(tag), classes, rest);
}

export function svg(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return filled(document.createElementNS(SVG, tag), classes, rest);
}

function filled(element, classes, rest) {
  const { style = {}, class: more, ...attributes } = rest[0]?.constructor === Object ? rest.shift() : {};
  element.classList.add(...[classes, more].flat().filter(Boolean));
  for (const [name, value] of Object.entries(attributes)) {
    if (isPresent(value)) element.setAttribute(name, value);
  }
  for (const [name, value] of Object.entries(style)) element.style.setProperty(name, value);
  for (const child of rest.flat(Infinity)) {
    if (isPresent(child) && child !== "") element.append(typeof child === "string" ? spelt(child) : child);
  }
  return element;
}

/** As the command line spells them. */
function spelt(text) {
  return text.replace(UNSEEN, (mark) => {
    const code = mark.charCodeAt(0).toString(16);
    return code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
  });
}

function isPresent(value) {
  return value !== null && value !== undefined && value !== false;
}

const offered = new WeakMap();
const mounted = new WeakMap();

/**
 * A place for a node that has a life of its own, such as a form. Updates leave the node alone until another is offered
 * with a different `data-key`, or without one, with different markup.
 */
export function slot(node) {
  const place = h("div.slot");
  offered.set(place, node);
  return place;
}

/** Done last, since putting a node into a fresh page would take it, and the focus, out of the live one. */
export function fillSlots(root) {
  for (const place of root.querySelectorAll(".slot")) {
    const node = offered.get(place);
    const identity = node && (node.dataset.key ?? node.outerHTML);
    if (node === place.firstChild || (place.firstChild && identity === mounted.get(place))) continue;
    place.replaceChildren(...(node ? [node] : []));
    mounted.set(place, identity);
  }
}

/** Make `live` hold what `fresh` holds, in place, so that an update keeps focus, selection and scroll. */
export function patchChildren(live, fresh) {
  const spare = Map.groupBy(live.childNodes, identity);
  const nodes = [...fresh.childNodes].map((node) => {
    const old = spare.get(identity(node))?.shift();
    if (old) patch(old, node);
    return old ?? node;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  nodes.forEach((node, index) => {
    if (live.childNodes[index] !== node) live.insertBefore(node, live.childNodes[index] ?? null);
  });
}

/** Siblings that are alike in this are paired in order. */
function identity(node) {
  return `${node.nodeName} ${offered.has(node)} ${node.dataset?.key ?? ""}`;
}

function patch(live, fresh) {
  if (live.nodeType === Node.TEXT_NODE) {
    if (live.textContent !== fresh.textContent) live.textContent = fresh.textContent;
  } else if (offered.has(fresh)) {
    offered.set(live, offered.get(fresh));
  } else {
    for (const name of new Set([...live.getAttributeNames(), ...fresh.getAttributeNames()])) {
      const value = fresh.getAttribute(name);
      if (name === "open" || value === live.getAttribute(name)) continue;
      if (value === null) live.removeAttribute(name);
      else if (name === "style") live.style.cssText = fresh.style.cssText;
      else live.setAttribute(name, value);
    }
    patchChildren(live, fresh);
  }
}

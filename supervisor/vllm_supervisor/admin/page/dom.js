// Builds elements, and brings the page up to date without replacing what has not changed.

const SVG = "http://www.w3.org/2000/svg";

/** Children are nodes, strings, or lists of them. Those that are not truthy are left out. */
function html(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes, ...children) {
  return fill(document.createElementNS(SVG, tag), attributes, children);
}

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children.flat(Infinity).filter(Boolean)) {
    element.append(child instanceof Node ? child : textNode(child));
  }
  return element;
}

/** Every string reaches the page through here, so none can become markup. */
function textNode(text) {
  const node = new Text();
  node.textContent = printable(text);
  return node;
}

/** Control characters from a log could hide text or reverse it, so they are shown as escapes. */
function printable(text) {
  const escape = (char) => `\\u${char.codePointAt(0).toString(16).padStart(4, "0")}`;
  return text.replace(/[\n\t]/g, " ").replace(/[\p{Cc}\p{Cf}]/gu, escape);
}

/** Make these the children of the element with this id. */
function show(id, ...children) {
  patchChildren(document.getElementById(id), html("div", {}, children));
}

/** A node that stays in place keeps its focus, its selection and whether it is open. */
function patchChildren(live, fresh) {
  const present = childrenByKey(live);
  const wanted = childrenByKey(fresh);
  for (const [key, node] of present) {
    if (!wanted.has(key)) node.remove();
  }
  let next = live.firstChild;
  for (const [key, node] of wanted) {
    const kept = present.get(key);
    if (kept) patch(kept, node);
    if (kept === next) next = next.nextSibling;
    else live.insertBefore(kept ?? node, next);
  }
}

/** An element that may come or go among others of its tag needs a `data-key`. */
function childrenByKey(parent) {
  const children = new Map();
  for (const node of parent.childNodes) {
    let key = `${node.nodeName} ${node.dataset?.key ?? ""}`;
    while (children.has(key)) key += "+";
    children.set(key, node);
  }
  return children;
}

function patch(live, fresh) {
  if (live instanceof Text) {
    patchText(live, fresh.textContent);
    return;
  }
  for (const name of live.getAttributeNames()) {
    // Only the reader opens and closes a <details>.
    if (name !== "open" && !fresh.hasAttribute(name)) live.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (live.getAttribute(name) !== value) live.setAttribute(name, value);
  }
  patchChildren(live, fresh);
}

/** Only the part that differs is changed, so that a selection outlasts a time that counts up. */
function patchText(node, text) {
  const old = node.textContent;
  if (old === text) return;
  const shorter = Math.min(old.length, text.length);
  let start = 0;
  while (start < shorter && old[start] === text[start]) start++;
  let end = 0;
  while (end < shorter - start && old.at(-1 - end) === text.at(-1 - end)) end++;
  // In this order, a selection of the old part comes to cover the new part.
  node.insertData(start, text.slice(start, text.length - end));
  node.deleteData(text.length - end, old.length - end - start);
}

// DOM helpers.

export const getById = (id) => document.getElementById(id);
export const queryAll = (selector) => [...document.querySelectorAll(selector)];
export const clamp = (value, min = 0, max = 1) => Math.min(Math.max(value, min), max);

// Strings become text nodes, so a file name is never parsed as HTML.
export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Rebuilds an element's children only when `content` has changed, which preserves the keyboard focus.
const renderedKeys = new WeakMap();
export function updateChildren(parent, content, buildChildren) {
  const key = JSON.stringify(content);
  if (renderedKeys.get(parent) !== key) parent.replaceChildren(...buildChildren(content));
  renderedKeys.set(parent, key);
}

// An answer's Markdown, from the tree that the server parsed.

import { h } from "./dom.js";

const TAGS = new Set("p blockquote ul ol li pre code em strong s br hr table thead tbody tr th td".split(" "));

export const markdown = (nodes, tone) => h("div.markdown", { class: tone, dir: "auto" }, nodes.map(element));

function element(node) {
  if (typeof node === "string") return node;
  const { tag, href, start, align } = node;
  const children = node.children.map(element);
  // A link's words are the model's, so its title says where it leads.
  if (tag === "a" && href) return h("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, children);
  // They rank below the page's own headings.
  if (/^h[1-6]$/.test(tag)) return h(`h${Math.min(6, Number(tag[1]) + 2)}`, children);
  const made = h(TAGS.has(tag) ? tag : "span", { start, style: align ? { "text-align": align } : {} }, children);
  return tag === "table" ? h("div.scrolls", made) : made;
}

// Reading from the server. An answer that has not changed is neither sent nor parsed again.

const REMEMBERED = 20;
const known = new Map();

/** The server answered, and said why there is nothing to show. */
export class Refusal extends Error {}

export class Unreachable extends Error {}

export async function read(view, parameters = {}) {
  const given = Object.entries(parameters).filter(([, value]) => value !== undefined);
  const url = `api/${view}?${new URLSearchParams(given)}`;
  let entry = known.get(url);
  const response = await fetch(url, { headers: entry ? { "If-None-Match": entry.tag } : {} }).catch(() => null);
  if (response === null) throw new Unreachable();
  if (response.status !== 304) {
    if (!response.ok) throw new Refusal(await response.text());
    entry = { tag: response.headers.get("ETag"), value: await response.json() };
  }
  known.delete(url);
  known.set(url, entry);
  if (known.size > REMEMBERED) known.delete(known.keys().next().value);
  return entry.value;
}

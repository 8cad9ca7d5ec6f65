// Requests to the routes of teamtape.server, which the viewer has only with --allow-actions.

import { Refusal, Unreachable } from "./api.js";

export const runsUrl = (team) => `teams/${encodeURIComponent(team)}/runs`;

export function runUrl(run, route) {
  const query = new URLSearchParams({ session_id: run.session });
  return `${runsUrl(run.actions.team)}/${encodeURIComponent(run.id)}/${route}?${query}`;
}

/** Has the page read the tape now, and not at its next turn. */
export const announceChange = () => dispatchEvent(new Event("tapechange"));

export async function post(url, body = {}) {
  const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(url, request).catch(() => null);
  if (response === null) throw new Unreachable();
  if (response.ok) return response.json();
  const isJson = response.headers.get("Content-Type") === "application/json";
  throw new Refusal(isJson ? (await response.json()).error.message : await response.text());
}

/** JSON that somebody typed. Its numbers go on as they were written, since JavaScript would round a large one. */
export function typedJson(text, what) {
  const exact = (key, value, context) => {
    if (typeof value !== "number") return value;
    if (context) return JSON.rawJSON(context.source);
    if (Math.abs(value) > Number.MAX_SAFE_INTEGER) throw new RangeError("this browser would round one of its numbers");
    return value;
  };
  try {
    return JSON.parse(text, exact);
  } catch (error) {
    throw new Refusal(`${what} cannot be read as JSON: ${error.message}`);
  }
}

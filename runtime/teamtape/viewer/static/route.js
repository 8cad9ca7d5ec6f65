// Addresses. All that a page shows is in its address, so Back, reloading and new tabs work.

export function href(name, parameters = {}) {
  const given = Object.entries(parameters).filter(([, value]) => value !== null && value !== undefined);
  return `#/${name}${given.length ? `?${new URLSearchParams(given)}` : ""}`;
}

export function currentRoute() {
  const [, name, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  return { name, parameters: Object.fromEntries(new URLSearchParams(query)) };
}

/** The current address with some parameters changed. */
export function changed(parameters) {
  const route = currentRoute();
  return href(route.name, { ...route.parameters, ...parameters });
}

export function runHref(run, more = {}) {
  return href("run", { id: run.id, session: run.session, ...more });
}

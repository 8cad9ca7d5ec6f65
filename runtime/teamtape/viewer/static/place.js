// The reader's place: kept through updates, and restored by Back and by a reload.

const ROWS = ".decisions > li, .lane, tbody > tr, article, .pair";

/** Make a change without moving what is being read. The browser by itself holds only the window's top edge. */
export function keepingPlace(root, change) {
  const anchor = beingRead(root);
  const top = anchor?.getBoundingClientRect().top;
  change();
  const moved = anchor?.isConnected ? anchor.getBoundingClientRect().top - top : 0;
  if (Math.abs(moved) >= 1) scrollBy(0, moved);
}

function beingRead(root) {
  const selection = getSelection();
  const inSight = [...root.querySelectorAll(ROWS)].filter((row) => {
    const { top, bottom } = row.getBoundingClientRect();
    // At the top of a list, new rows are what the reader waits for.
    return bottom > 0 && top < innerHeight && (scrollY > 0 || row.closest(".workspace"));
  });
  return (
    inSight.find((row) => !selection.isCollapsed && row.contains(selection.anchorNode)) ??
    inSight.find((row) => row.matches(":focus-within")) ??
    inSight.find((row) => row.matches(":hover")) ??
    (scrollY > 0 ? inSight.find((row) => row.getBoundingClientRect().top < innerHeight / 2) : undefined)
  );
}

const linksTo = (root, address) => [...root.querySelectorAll("a")].filter((a) => a.getAttribute("href") === address);

export function savePlace(root) {
  const link = root.contains(document.activeElement) ? document.activeElement.getAttribute("href") : null;
  const number = link && linksTo(root, link).indexOf(document.activeElement);
  history.replaceState({ scrolled: scrollY, link, number }, "");
}

export function restorePlace(root, place) {
  const link = place?.link && linksTo(root, place.link)[place.number];
  (link || root).focus({ preventScroll: true });
  scrollTo(0, place?.scrolled ?? 0);
}

// The worker renders the page; this only swaps in a fresh copy.
async function refresh() {
  // Replacing the page would lose a selection that is about to be copied.
  if (!document.hidden && getSelection().isCollapsed) {
    let fresh = null;
    try {
      const url = location.origin + location.pathname; // Without a password, which fetch refuses.
      const response = await fetch(url, { signal: AbortSignal.timeout(5000) });
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      fresh = response.ok && page.querySelector("main");
    } catch {
      // Shown below.
    }
    if (fresh) document.querySelector("main").replaceWith(fresh);
    document.getElementById("stale").hidden = Boolean(fresh);
  }
  setTimeout(refresh, 1000);
}
setTimeout(refresh, 1000);

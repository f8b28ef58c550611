// Light or dark. Not a module, so that it runs before the first paint.
{
  const KEY = "replayhub-theme";
  const root = document.documentElement;
  const darkSystem = matchMedia("(prefers-color-scheme: dark)");
  const system = () => (darkSystem.matches ? "dark" : "light");
  let chosen = null;
  try {
    chosen = localStorage.getItem(KEY);
  } catch {
    // Storage is blocked, so a choice lasts until the page is closed.
  }

  const apply = () => {
    root.dataset.theme = chosen ?? system();
    document.getElementById("theme")?.setAttribute("aria-pressed", root.dataset.theme === "dark");
    dispatchEvent(new Event("themechange"));
  };

  const toggle = () => {
    const other = root.dataset.theme === "dark" ? "light" : "dark";
    // Choosing what the system has goes back to following it.
    chosen = other === system() ? null : other;
    apply();
    try {
      if (chosen) localStorage.setItem(KEY, chosen);
      else localStorage.removeItem(KEY);
    } catch {
      // As above.
    }
  };

  apply();
  darkSystem.addEventListener("change", apply);
  addEventListener("DOMContentLoaded", () => {
    document.getElementById("theme").addEventListener("click", toggle);
    apply();
  });
}

// node browser.js CHROMIUM URL STEPS: use the page as a person would. Prints what it shows after each of the JSON steps.
import { chromium } from "playwright-core";

const [executablePath, url, steps] = process.argv.slice(2);
const quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"];
const browser = await chromium.launch({ executablePath, args: quiet });

function watch() {
  window.seen = { progress: false, updates: 0 };
  const [bar, answer] = ["progress", "answer"].map((id) => document.getElementById(id));
  new MutationObserver(() => (seen.progress ||= !bar.hidden)).observe(bar, { attributes: true });
  new MutationObserver(() => seen.updates++).observe(answer, { childList: true });
}

function look() {
  const [status, answer] = ["status", "answer"].map((id) => document.getElementById(id));
  document.body.style.background = "Canvas";
  const colours = [getComputedStyle(status).color, getComputedStyle(document.body).backgroundColor];
  const { scrollWidth, clientWidth } = document.documentElement;
  const ids = JSON.parse(answer.dataset.ids ?? "[]");
  return { status: status.textContent, text: answer.textContent, ids, colours, overflow: scrollWidth - clientWidth, ...seen };
}

try {
  const page = await browser.newPage({ viewport: { width: 800, height: 620 } });
  page.on("pageerror", (error) => console.error(error));
  await page.goto(url);
  await page.evaluate(watch);
  const shown = [];
  for (const step of JSON.parse(steps)) {
    if (step.width) await page.setViewportSize({ width: step.width, height: 620 });
    if (step.scheme) await page.emulateMedia({ colorScheme: step.scheme });
    if (step.pick) await page.setInputFiles("#files", step.pick);
    if (step.length) await page.fill("#length", String(step.length));
    if (step.prompt) {
      await page.fill("#prompt", step.prompt.repeat(step.times ?? 1));
      await page.click("#generate");
    }
    if (step.stopAfter) {
      await page.waitForTimeout(step.stopAfter);
      await page.click("#stop");
    }
    const started = Date.now();
    await page.locator("#files:enabled").waitFor({ timeout: 240_000 });
    shown.push({ seconds: (Date.now() - started) / 1000, ...(await page.evaluate(look)) });
    if (step.screenshot) await page.screenshot({ path: step.screenshot });
  }
  console.log(JSON.stringify(shown));
} finally {
  await browser.close();
}

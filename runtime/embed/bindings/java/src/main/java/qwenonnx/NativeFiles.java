package qwenonnx;

import com.sun.jna.Platform;
import java.io.File;
import java.io.IOException;
import java.io.InputStream;
import java.io.UncheckedIOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardCopyOption;
import java.util.List;

/**
 * The jar's libraries for this system. They are unpacked once, since they must lie side by side.
 */
final class NativeFiles {
  private static final String NAME = "qwen_onnx";
  private static final String PACKED = "native/" + Platform.RESOURCE_PREFIX + "/";

  private NativeFiles() {}

  /** What JNA is to load. A copy on jna.library.path comes first. */
  static String locate() {
    String file = System.mapLibraryName(NAME);
    for (String folder : System.getProperty("jna.library.path", "").split(File.pathSeparator)) {
      if (!folder.isEmpty() && new File(folder, file).isFile()) {
        return NAME;
      }
    }
    try (InputStream index = NativeFiles.class.getResourceAsStream(PACKED + "index")) {
      if (index == null) {
        return NAME;
      }
      List<String> lines =
          new String(index.readAllBytes(), StandardCharsets.UTF_8).lines().toList();
      List<String> names = lines.subList(1, lines.size()); // after a hash of them all
      Path home = Path.of(System.getProperty("user.home"));
      try {
        return unpack(names, home.toRealPath().resolve(".cache/qwen-onnx-library/" + lines.get(0)))
            .resolve(file)
            .toString();
      } catch (IOException noHome) {
        return unpack(names, Files.createTempDirectory("qwen-onnx-library"))
            .resolve(file)
            .toString();
      }
    } catch (IOException cause) {
      throw new UncheckedIOException("cannot unpack the library", cause);
    }
  }

  // A file appears whole or not at all, so processes may start together.
  private static Path unpack(List<String> names, Path folder) throws IOException {
    Files.createDirectories(folder);
    for (String name : names) {
      if (!Files.exists(folder.resolve(name))) {
        Path part = Files.createTempFile(folder, name, ".part");
        try (InputStream content = NativeFiles.class.getResourceAsStream(PACKED + name)) {
          Files.copy(content, part, StandardCopyOption.REPLACE_EXISTING);
          Files.move(part, folder.resolve(name), StandardCopyOption.ATOMIC_MOVE);
        } finally {
          Files.deleteIfExists(part);
        }
      }
    }
    return folder;
  }
}

package qwenonnx;

import com.google.gson.internal.LinkedTreeMap;
import java.util.Collection;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.SortedMap;

/** The model writes a schema's properties in their order, and most maps have none. */
final class SchemaOrder {
  private SchemaOrder() {}

  /** Looks where the order binds the answer: in json_schema, and in a strict tool. */
  static void check(Object value, boolean isBound) {
    if (value instanceof Collection<?> items) {
      items.forEach(item -> check(item, isBound));
    } else if (value instanceof Map<?, ?> fields) {
      boolean binds = isBound || fields.entrySet().contains(Map.entry("strict", true));
      fields.forEach(
          (name, field) -> {
            if (binds && "properties".equals(name) && hasNoOrder(field)) {
              throw new QwenException(
                  "the model writes a schema's properties in their order, which this map loses;"
                      + " give them as a LinkedHashMap, a record or a JsonElement");
            }
            check(field, binds || "json_schema".equals(name));
          });
    }
  }

  private static boolean hasNoOrder(Object value) {
    return value instanceof Map<?, ?> map
        && map.size() > 1
        && !(map instanceof LinkedHashMap
            || map instanceof SortedMap
            || map instanceof LinkedTreeMap);
  }
}

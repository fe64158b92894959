package shop;

import jakarta.servlet.annotation.WebListener;
import jakarta.servlet.http.*;
import java.util.Collections;
import java.util.List;

/** Mirrors each session's attributes to the Redis hash session:ID. */
@WebListener
public class Mirror implements HttpSessionAttributeListener, HttpSessionIdListener, HttpSessionListener {
    private static String key(HttpSession session) {
        return "session:" + session.getId();
    }

    /** Fills a session from the entry under its own id. */
    static void load(HttpSession session) {
        List<?> fields = (List<?>) Redis.call("HGETALL", key(session));
        for (int i = 0; i < fields.size(); i += 2) {
            String name = (String) fields.get(i);
            if (session.getAttribute(name) == null) session.setAttribute(name, fields.get(i + 1));
        }
    }

        private static void store(HttpSession session, String name) {
        Redis.call("HSET", key(session), name, String.valueOf(session.getAttribute(name)));
        Redis.call("EXPIRE", key(session), "1800");
    }

    @Override
    public void attributeAdded(HttpSessionBindingEvent event) {
        // For a replaced attribute, the event carries the old value.
        store(event.getSession(), event.getName());
    }

    @Override
    public void attributeReplaced(HttpSessionBindingEvent event) {
        attributeAdded(event);
    }

    @Override
    public void attributeRemoved(HttpSessionBindingEvent event) {
        Redis.call("HDEL", key(event.getSession()), event.getName());
    }

    /** Written anew, since the two keys may be in different slots of a cluster. */
    @Override
    public void sessionIdChanged(HttpSessionEvent event, String oldId) {
        HttpSession session = event.getSession();
        for (String name : Collections.list(session.getAttributeNames())) store(session, name);
        Redis.call("DEL", "session:" + oldId);
    }

    @Override
    public void sessionDestroyed(HttpSessionEvent event) {
        Redis.call("DEL", key(event.getSession()));
    }
}

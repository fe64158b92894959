package shop;

import jakarta.servlet.annotation.WebServlet;
import jakarta.servlet.http.*;
import java.io.IOException;

/** What other apps do, and the example shop does not. */
@WebServlet(value = "/quirks/*", loadOnStartup = 1)
public class Quirks extends HttpServlet {
    @Override
    protected void service(HttpServletRequest request, HttpServletResponse response) throws IOException {
        switch (request.getPathInfo()) {
            case "/login-in-place" -> request.getSession().setAttribute("user", request.getParameter("user"));
            case "/rotate" -> request.changeSessionId();
            case "/php-logout" -> response.addHeader("Set-Cookie", "JSESSIONID=deleted; Max-Age=0; Path=/shop");
            case "/fragile" -> {
                if (Redis.call("GET", "fragile") instanceof String status) response.setStatus(Integer.parseInt(status));
                else Mirror.load(request.getSession());
            }
            case "/held" -> {
                Redis.call("SET", "held", "1");
                Redis.call("BLPOP", "release", "60");
            }
            default -> { }
        }
        response.getWriter().printf("id=%s header=%s link=%s", request.getRequestedSessionId(), request.getHeader("X-Sidegate-User"), response.encodeURL("/shop/account"));
    }
}
